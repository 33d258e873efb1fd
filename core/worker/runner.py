"""A case in its worker: the model loaded from its snapshot, and the path that calls it."""

import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from crosspath.base.errors import NotMeasured
from crosspath.capture.rank_sync import all_ranks
from crosspath.models.workload.loader import ModelLoader
from crosspath.models.workload.quantised import quantise
from crosspath.models.workload.snapshot import cast_values, load_snapshot
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Compiled, Target
from crosspath.paths.transforms.buckets import prepare_padded
from crosspath.paths.transforms.precision import apply_transforms
from crosspath.records.artifacts import Artifacts
from crosspath.records.case import threads_a_rank
from crosspath.runtime import machine, memory
from crosspath.verify import precision
from crosspath.verify.check_call import CompiledWorkload, refuse_what_cannot_be_exported
from crosspath.verify.judge import Tolerance
from crosspath.verify.reference import Reference
from crosspath.worker.context import WorkerContext

_MOST_CALLS_A_ROUND = 100
_WAKING_S = 0.01


class LoadedModel:
    def __init__(self, context: WorkerContext, artifacts: Artifacts) -> None:
        case, info = context.case, artifacts.model
        self.case, self.path, self.artifacts = case, context.path, artifacts
        if artifacts.is_upcast:  # or the tensors that the model makes would stay narrow
            torch.set_default_dtype(getattr(torch, info.dtype))
        self.loader = ModelLoader(info.spec, case.seed)
        self.workload = self.loader.make(case.device, from_snapshot_of=artifacts.data_bytes)
        if case.quantize:
            quantise(self.workload.module, case.quantize)
        device = precision.configure_torch(case.device, info.dtype)
        torch.set_num_threads(threads_a_rank(case.threads, case.ranks))
        load_snapshot(self.workload, artifacts.snapshot, str(device))
        self.workload.effects, self.workload.sharding = self.reference().effects, info.sharding
        self.tolerance = Tolerance(info.dtype, case.tolerance or artifacts.floor)
        self.target = replace(Target.of(case, device, info.dtype), enter=context.enter)
        apply_transforms(self.workload.module, case.transforms, device, info.dtype)

    def pristine(self) -> Workload:
        """Another copy of the model, which no path or transform has touched."""
        loader = ModelLoader(self.artifacts.model.spec, self.case.seed)
        workload = loader.make(self.case.device, from_snapshot_of=self.artifacts.data_bytes)
        load_snapshot(workload, self.artifacts.snapshot, str(self.target.device))
        workload.effects = self.workload.effects
        return workload

    def listed_calls(self) -> list[Inputs]:
        """The model's own `calls()`, in the example's dtype and on its device."""
        dtype = precision.storage_dtype(self.case.dtype, self.case.autocast)
        calls = cast_values(self.loader.listed_calls(), dtype, str(self.target.device))
        example = self.workload.inputs.tensors()
        for call in calls:
            for tensor, like in zip(call.tensors(), example, strict=False):
                tensor.requires_grad_(like.requires_grad and tensor.dtype == like.dtype)
        return calls

    def reference(self, file: Path | None = None) -> Reference:
        """Mapped anew for each use, so that it does not stay in this worker's memory."""
        return Reference.load(file or self.artifacts.reference)


def loaded_model(context: WorkerContext, artifacts: Artifacts) -> LoadedModel:
    """That of the worker's runner, if it has one."""
    runner = context.find(Runner)
    return runner.model if runner else LoadedModel(context, artifacts)


class Runner(CompiledWorkload):
    """The model, handed to the case's path."""

    def __init__(
        self, model: LoadedModel, prepare: Callable[[Workload, Target], Compiled] | None = None
    ) -> None:
        """`prepare` stands in for the path's own."""
        self.model, self.case, workload = model, model.case, model.workload
        self.loaded_bytes = memory.private_bytes()
        # What the path made of the inputs of each step. The example is under None.
        self.bound: dict[int | None, Any] = {}
        # What is timed, unless a step is named: steps, with the share of the calls that each has.
        self.mix: Mapping[Any, float] = model.artifacts.traits.traffic.mix or {None: 1.0}
        uses_torch_export = model.case.path.uses_torch_export
        if uses_torch_export:
            refuse_what_cannot_be_exported(workload, workload.inputs)
        start = time.perf_counter()
        compiled = prepare_padded(prepare or model.path.prepare, workload, model.target)
        self.prepare_s = time.perf_counter() - start
        super().__init__(workload, model.target, compiled, model.tolerance, uses_torch_export)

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
        if effects.changes_inputs or step not in self.bound:
            inputs = self.workload.inputs if step is None else self.workload.calls[step]
            self.bound[step] = self.compiled.bind(inputs.fresh())
        is_varied = self.case.varies_inputs and self.compiled.vary(self.bound[step])
        if (effects.accumulates or effects.changes_inputs or is_varied) and self.target.on_gpu:
            torch.accelerator.synchronize()
        return self.bound[step]

    def time_calls(self, seconds: float, step: int | None) -> list[float]:
        """Each time is that of a call, or the weighted mean over the mix."""
        call, compiles = self.compiled.call, self.compiled.compiles()
        mix = self.mix if step is None else {step: 1.0}
        times: list[float] = []
        gc.disable()
        try:
            # The first calls pay for waking the cores and the device up, and are dropped.
            awake = time.perf_counter() + _WAKING_S
            while all_ranks(time.perf_counter() < awake):
                call(self.ready(next(iter(mix))))
            end = time.perf_counter() + seconds
            while all_ranks(
                not times or (time.perf_counter() < end and len(times) < _MOST_CALLS_A_ROUND)
            ):
                times.append(sum(share * self._time(each) for each, share in mix.items()))
        finally:
            gc.enable()
        return times if self.compiled.compiles() == compiles else []

    def time_back_to_back(self, calls: int) -> float:
        """Milliseconds a call, with one wait after the last."""
        if self.workload.effects.accumulates or self.workload.effects.changes_inputs:
            raise NotMeasured("the model's state or inputs have to be reset between calls")
        return sum(share * self._time_burst(step, calls) for step, share in self.mix.items())

    def _time(self, step: int | None) -> float:
        call, bound = self.compiled.call, self.ready(step)
        start = time.perf_counter_ns()
        call(bound)
        return (time.perf_counter_ns() - start) / 1e6

    def _time_burst(self, step: int | None, calls: int) -> float:
        compiled, bound = self.compiled, self.ready(step)
        compiled.call(bound)
        start = time.perf_counter_ns()
        with compiled.pipelined():
            for _ in range(calls):
                compiled.call(bound)
        return (time.perf_counter_ns() - start) / 1e6 / calls
