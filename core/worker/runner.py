"""A case in its worker: the path, with the model loaded from its snapshot."""

import gc
import importlib
import time
from pathlib import Path
from typing import Any

import torch

from crosspath.base.errors import NotMeasured, Unsupported
from crosspath.capture.rank_sync import all_ranks
from crosspath.models.workload.loader import ModelLoader
from crosspath.models.workload.quantised import quantise
from crosspath.models.workload.snapshot import load_snapshot
from crosspath.models.workload.workload import Inputs, Outcome, Workload
from crosspath.paths.contract import Compiled, Target
from crosspath.paths.transforms.precision import apply_transforms, with_state_upcast
from crosspath.records.artifacts import Artifacts
from crosspath.records.case import Case, threads_a_rank
from crosspath.records.checks import StageListener
from crosspath.runtime import machine
from crosspath.verify import precision
from crosspath.verify.judge import Expected, Tolerance, judge
from crosspath.verify.reference import Reference

_MOST_CALLS_A_ROUND = 100
_WAKING_S = 0.01


class LoadedCase:
    compiled: Compiled

    def __init__(self, enter: StageListener, case: Case) -> None:
        self.enter, self.case = enter, case
        self.path_module = importlib.import_module(case.path.module)
        # What the path made of the inputs of each step. The example is under None.
        self.bound: dict[int | None, Any] = {}
        self.loaded_bytes = 0
        # The device's context and the judge's code are not the path's time or memory.
        sample: Outcome = {"": torch.ones(8, device=case.device).cpu()}
        judge(sample, Expected(sample, sample), Tolerance("float32"), 1)

    def load(self, artifacts: Artifacts) -> None:
        case, model = self.case, artifacts.model
        if artifacts.is_upcast:  # or the tensors that the model makes would stay narrow
            torch.set_default_dtype(getattr(torch, model.dtype))
        self.loader = loader = ModelLoader(model.spec, case.seed)
        self.workload = loader.make(case.device, from_snapshot_of=artifacts.data_bytes)
        if case.quantize:
            quantise(self.workload.module, case.quantize)
        device = precision.configure_torch(case.device, model.dtype)
        threads = threads_a_rank(case.threads, case.ranks)
        torch.set_num_threads(threads)
        load_snapshot(self.workload, artifacts.snapshot, str(device))
        self._reference_file, self.dtype = artifacts.reference, model.dtype
        self.workload.effects, self.workload.sharding = self.reference().effects, model.sharding
        self.tolerance = Tolerance(model.dtype, case.tolerance or artifacts.floor)
        dtype = "tf32" if case.transforms.precision == "tf32" else model.dtype
        self.target = Target(
            device,
            dtype,
            case.autocast,
            threads,
            case.path.variant,
            case.compile_options,
            self.enter,
            variant_options=case.path.options,
            transforms=case.transforms,
            open_axes=case.open_axes,
            lists_kernels=case.lists_kernels,
            artifact_dir=case.artifact_dir,
            for_export=case.for_export,
        )
        apply_transforms(self.workload.module, case.transforms, self.target.device, model.dtype)

    def prepare(self) -> float:
        """Hands the model to the path. Returns the seconds that this took."""
        self.refuse_what_cannot_be_exported(self.workload.inputs)
        start = time.perf_counter()
        self.compiled = self.path_module.prepare(self.workload, self.target)
        return time.perf_counter() - start

    def pristine(self, artifacts: Artifacts) -> Workload:
        """Another copy of the model, which no path or tweak has touched."""
        loader = ModelLoader(artifacts.model.spec, self.case.seed)
        workload = loader.make(self.case.device, from_snapshot_of=artifacts.data_bytes)
        load_snapshot(workload, artifacts.snapshot, str(self.target.device))
        workload.effects = self.workload.effects
        return workload

    def reference(self, file: Path | None = None) -> Reference:
        """Mapped anew for each use, so that it does not stay in this worker's memory."""
        return Reference.load(file or self._reference_file)

    def read(self, raw: Any, expected: Expected) -> Outcome:
        """What a call left, in the form in which eager's is."""
        outcome = self.compiled.read(raw)
        if self.case.transforms.precision:
            return with_state_upcast(outcome, expected.eager)
        return outcome

    def refuse_what_cannot_be_exported(self, inputs: Inputs) -> None:
        why = self.workload.effects.reshapes or self.workload.overlap(inputs)
        if why and self.case.path.exports:
            raise Unsupported(f"{why}, which an exported graph cannot express")

    def settle_on_cores(self) -> None:
        """From here on, every worker runs on the same cores. Compiling may use them all."""
        cpus = machine.allowed_cpus()
        if self.target.device.type == "cpu" and self.case.threads < len(cpus):
            machine.pin_threads(cpus[: self.case.threads])

    def ready(self, step: int | None = None) -> Any:
        """Undoes the last call's effects, so that each timed call does the same work."""
        effects = self.workload.effects
        if effects.accumulates:
            self.compiled.reset()
        if effects.changes_inputs:
            inputs = self.workload.inputs if step is None else self.workload.calls[step]
            self.bound[step] = self.compiled.bind(inputs.fresh())
        if (effects.accumulates or effects.changes_inputs) and self.target.on_gpu:
            torch.accelerator.synchronize()
        return self.bound[step]

    def time_calls(self, seconds: float, step: int | None) -> list[float]:
        call, compiles = self.compiled.call, self.compiled.compiles()
        times: list[float] = []
        gc.disable()
        try:
            # The first calls pay for waking the cores and the device up, and are dropped.
            awake = time.perf_counter() + _WAKING_S
            while all_ranks(time.perf_counter() < awake):
                call(self.ready(step))
            end = time.perf_counter() + seconds
            while all_ranks(
                not times or (time.perf_counter() < end and len(times) < _MOST_CALLS_A_ROUND)
            ):
                bound = self.ready(step)
                start = time.perf_counter_ns()
                call(bound)
                times.append((time.perf_counter_ns() - start) / 1e6)
        finally:
            gc.enable()
        return times if self.compiled.compiles() == compiles else []

    def time_back_to_back(self, calls: int) -> float:
        """Milliseconds a call, with one wait after the last."""
        if self.workload.effects.accumulates or self.workload.effects.changes_inputs:
            raise NotMeasured("the model's state or inputs have to be reset between calls")
        compiled, bound = self.compiled, self.ready()
        compiled.call(bound)
        start = time.perf_counter_ns()
        with compiled.pipelined():
            for _ in range(calls):
                compiled.call(bound)
        return (time.perf_counter_ns() - start) / 1e6 / calls
