"""A path with a model loaded, in its worker. `run` and `shapes` both work at this bench."""

import gc
import importlib
import time
from typing import Any

import torch

from crosspath import machine
from crosspath.measure import precision
from crosspath.measure.judge import Expected, Tolerance, judge, overall
from crosspath.measure.plans import Plan
from crosspath.measure.reference import Reference
from crosspath.models.workload.making import Maker
from crosspath.models.workload.quantised import quantise
from crosspath.models.workload.snapshot import load_snapshot
from crosspath.models.workload.workload import Inputs, Outcome, Workload
from crosspath.paths.contract import Compiled, Target
from crosspath.paths.registry import PathInfo
from crosspath.ranks.lockstep import agreed
from crosspath.records import OutputCheck, Status
from crosspath.settings import Settings
from crosspath.workers.messages import StageListener

_MOST_CALLS_A_ROUND = 100
_WAKING_S = 0.01


class Bench:
    compiled: Compiled

    def __init__(
        self, enter: StageListener, path: PathInfo, device: str, settings: Settings
    ) -> None:
        self.enter, self.path, self.settings = enter, path, settings
        self.path_module = importlib.import_module(path.module)
        # The device's context and the judge's code are not the path's time or memory.
        sample: Outcome = {"": torch.ones(8, device=device).cpu()}
        judge(sample, Expected(sample, sample), Tolerance("float32"), 1)

    def load(self, plan: Plan) -> Plan:
        """Returns the plan that this row follows."""
        plan = plan.for_path(self.path)
        settings, model = self.settings, plan.model
        maker = Maker(model.recipe, settings.seed)
        self.workload = maker.make(plan.device, from_snapshot_of=plan.data_bytes)
        if model.quantize:
            quantise(self.workload.module, model.quantize)
        device = precision.configure_torch(plan.device, model.dtype)
        torch.set_num_threads(settings.threads)
        load_snapshot(self.workload, plan.snapshot, str(device))
        self._reference_file = plan.reference
        self.workload.effects = self.reference().effects
        self.tolerance = Tolerance(model.dtype, settings.tolerance or plan.floor)
        self.target = Target(
            device,
            model.dtype,
            settings.autocast,
            settings.threads,
            self.path.variant,
            settings.compile_options,
            self.enter,
            self.path.options,
        )
        return plan

    def reference(self) -> Reference:
        """Mapped anew for each use, so that it does not stay in this worker's memory."""
        return Reference.load(self._reference_file)

    def check(self, outcome: Outcome, call: int) -> list[OutputCheck]:
        return judge(outcome, self.reference().expected(call), self.tolerance, call)

    def verdict(
        self, checks: list[OutputCheck], name_call: bool = True
    ) -> tuple[Status, str | None]:
        status, reason = overall(checks, name_call)
        frozen = self.workload.effects.python_state
        exports = self.path.name.startswith(("onnx", "xla"))
        starts_right = all(check.status == "ok" for check in checks if check.call == 1)
        if status == "wrong" and frozen and exports and starts_right:
            reason = f"{reason}; self.{frozen[0]} is Python state, which an exported graph freezes"
        elif status == "wrong" and _may_skip_padding(self.workload):
            reason = (
                f"{reason}; in eager alone, nn.TransformerEncoder gives zeros for padding, "
                "unless it is built with enable_nested_tensor=False"
            )
        return status, reason

    def settle_on_cores(self) -> None:
        """From here on, every worker runs on the same cores. Compiling may use them all."""
        cpus = machine.allowed_cpus()
        if self.target.device.type == "cpu" and self.settings.threads < len(cpus):
            machine.pin_threads(cpus[: self.settings.threads])

    def ready(self, inputs: Inputs, bound: Any) -> Any:
        """Undoes the last call's effects, so that each timed call does the same work."""
        effects = self.workload.effects
        if effects.accumulates:
            self.compiled.reset()
        if effects.inputs:
            bound = self.compiled.bind(inputs.fresh())
        if (effects.accumulates or effects.inputs) and self.target.on_gpu:
            torch.accelerator.synchronize()
        return bound

    def time_calls(self, inputs: Inputs, bound: Any, seconds: float) -> list[float]:
        """Milliseconds for each call of one round, or nothing if the path compiled meanwhile."""
        call, compiles = self.compiled.call, self.compiled.compiles()
        times: list[float] = []
        gc.disable()
        try:
            # The first calls pay for waking the cores and the device up, and are dropped.
            awake = time.perf_counter() + _WAKING_S
            while agreed(time.perf_counter() < awake):
                call(self.ready(inputs, bound))
            end = time.perf_counter() + seconds
            while agreed(
                not times or (time.perf_counter() < end and len(times) < _MOST_CALLS_A_ROUND)
            ):
                bound = self.ready(inputs, bound)
                start = time.perf_counter_ns()
                call(bound)
                times.append((time.perf_counter_ns() - start) / 1e6)
        finally:
            gc.enable()
        return times if self.compiled.compiles() == compiles else []


def _may_skip_padding(workload: Workload) -> bool:
    encoders = (m for m in workload.module.modules() if isinstance(m, torch.nn.TransformerEncoder))
    return any(getattr(m, "use_nested_tensor", False) and not m.training for m in encoders)
