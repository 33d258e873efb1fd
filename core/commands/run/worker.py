"""Finds the largest submodules that `torch.export` takes, from the top of the model down."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from crosspath.commands.run.records import FindExportable
from crosspath.models.workload.submodules import first_inputs
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.export import flatten
from crosspath.paths.transforms.submodules import largest_submodules
from crosspath.verify.side_effects import find_effects
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import loaded_model

_BUDGET_S = 20.0
_LEAST_SHARE = 0.01
_TIMED_CALLS = 3


def find(context: WorkerContext, request: FindExportable) -> tuple[dict[str, float], bool] | None:
    loaded = loaded_model(context, request.artifacts)
    whole, target = loaded.pristine(), replace(loaded.target, enter=lambda _: None)

    def call(workload: Workload, inputs: Inputs) -> None:
        with torch.no_grad(), target.mixed_precision():
            workload.module(*inputs.args, **inputs.kwargs)

    def exports(workload: Workload) -> bool:
        try:
            calls = [workload.inputs.fresh() for _ in range(2)]
            workload.effects = find_effects(workload, calls, lambda given: call(workload, given))
            flatten.export(workload, workload.inputs, target)
        except Exception:
            return False
        return True

    if exports(whole):
        return None
    shares = _shares(whole.module, lambda: call(whole, whole.inputs.fresh()), target.on_gpu)
    end, untried = time.monotonic() + _BUDGET_S, []

    def is_exportable(name: str, module: nn.Module) -> bool:
        if shares.get(name, 0) < _LEAST_SHARE:  # or it is never called, as a list is not
            return False
        if time.monotonic() > end:
            untried.append(name)
            return False
        with first_inputs({name: module}) as given:
            call(whole, whole.inputs.fresh())
        return name in given and exports(Workload(module, given[name]))

    found = [name for name, _ in largest_submodules(whole.module, is_exportable)]
    found.sort(key=shares.__getitem__, reverse=True)
    return {name: shares[name] for name in found}, not untried


def _shares(root: nn.Module, call: Callable[[], None], on_gpu: bool) -> dict[str, float]:
    nanoseconds = Counter[str]()

    def clock(name: str, sign: int) -> Callable[..., None]:
        def read(*_: Any) -> None:
            if on_gpu:
                torch.accelerator.synchronize()
            nanoseconds[name] += sign * time.perf_counter_ns()

        return read

    with contextlib.ExitStack() as hooks:
        for name, module in root.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(clock(name, -1)))
            hooks.enter_context(module.register_forward_hook(clock(name, 1)))
        for _ in range(_TIMED_CALLS):
            call()
    return {name: spent / nanoseconds[""] for name, spent in nanoseconds.items()}
