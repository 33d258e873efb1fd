"""For `reduce`: the stages before XLA, and a script's lines that hand it the lowered model."""

import base64
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.export import ExportedProgram

from crosspath.models.workload.workload import Workload
from crosspath.paths.contract import Repro, Stages, Target
from crosspath.paths.export import flatten
from crosspath.paths.export.graph import graph_stage
from crosspath.paths.xla.arrays import find_device, to_jax, to_torch
from crosspath.paths.xla.lowering import Lowering


def stages(details: dict[str, Any]) -> Stages:
    checked = [graph_stage("torch.export", _as_lowered), graph_stage("our lowering", _op_by_op)]
    return Stages(checked, "XLA")


def repro(workload: Workload, target: Target, details: dict[str, Any]) -> Repro | None:
    if workload.train:
        return None
    return Repro(_stablehlo(workload, target), ["import base64, jax"], ["jax"])


def _as_lowered(program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    """With those of torch's decompositions that the lowering starts from."""
    return Lowering(program, on_gpu=False).program.module()(*given)


def _op_by_op(program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    """Outside `jit`, XLA has nothing to fuse or rewrite."""
    device = find_device(given[0].device if given else torch.device("cpu"))
    results = _as_jax_function(program, device)(*(to_jax(tensor, device) for tensor in given))
    return [to_torch(result) for result in results]


def _as_jax_function(program: ExportedProgram, device: Any) -> Callable[..., Any]:
    lowering = Lowering(program, on_gpu=device.platform != "cpu")
    weights = [to_jax(tensor, device) for tensor in lowering.weights]
    return lambda *arrays: lowering(weights, arrays, None)


def _stablehlo(workload: Workload, target: Target) -> list[str]:
    device = find_device(target.device)
    function = _as_jax_function(flatten.export(workload, workload.inputs, target)[0], device)
    module = jax.export.export(jax.jit(function))(
        *(to_jax(t, device) for t in workload.inputs.tensors())
    )
    return [
        "# The model as StableHLO, frozen as crosspath lowered it.",
        f"module = base64.b64decode({base64.b64encode(module.serialize())!r})",
        'jax.config.update("jax_enable_x64", True)',
        "function = jax.export.deserialize(bytearray(module)).call",
        "arrays = function(*map(jax.dlpack.from_dlpack, inputs))",
        "return [torch.from_dlpack(array) for array in arrays]",
    ]
