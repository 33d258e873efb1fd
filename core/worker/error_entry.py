"""Runs eager twice, to find the line at which its precision falls short."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from crosspath.base.errors import NotMeasured
from crosspath.models.workload import snapshot
from crosspath.models.workload.workload import Workload
from crosspath.paths.contract import Target
from crosspath.records.case import ModelTransforms
from crosspath.records.measurements import Blame
from crosspath.records.row import PassResult
from crosspath.runtime.requests import FindErrorEntry
from crosspath.verify.error_entry import NarrowCall, WideCall
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel


def find(context: WorkerContext, request: FindErrorEntry) -> PassResult[Blame]:
    model = LoadedModel(context, request.artifacts)

    def call(workload: Workload, target: Target, mode: AbstractContextManager[Any]) -> list[Any]:
        eager = model.path.prepare(workload, target)
        bound = eager.bind(workload.inputs.fresh())
        torch.manual_seed(model.case.seed)
        with mode:
            raw = eager.call(bound)
        return [value for _, value in workload.observe(*raw)]

    is_float32 = model.target.dtype in ("float32", "tf32") and not model.case.transforms.precision
    wider, usual = "float64" if is_float32 else "float32", torch.get_default_dtype()
    wide = model.pristine()
    snapshot.cast(wide, getattr(torch, wider))
    target = replace(model.target, dtype=wider, autocast=False, transforms=ModelTransforms())
    torch.set_default_dtype(getattr(torch, wider))
    call(wide, target, recorded := WideCall(wide.module))
    torch.set_default_dtype(usual)
    outputs = call(
        model.workload, model.target, narrow := NarrowCall(model.workload.module, recorded)
    )
    try:
        return PassResult(Blame(location=narrow.entry(outputs)))
    except NotMeasured as error:
        return PassResult(Blame(), missing={"location": str(error)})
