"""A workload as a serialised `jax.export` module, with its weights beside it."""

from pathlib import Path
from typing import Any

import jax
import numpy
import torch

from crosspath.base.notices import notice
from crosspath.paths import exported, varying
from crosspath.paths.contract import Target, Unsupported, Workload
from crosspath.paths.ports import Package
from crosspath.paths.xla.arrays import jax_dtype
from crosspath.paths.xla.lowering import Lowering
from crosspath.paths.xla.open_axes import OpenLowering


def write(workload: Workload, target: Target, folder: Path) -> Package:
    axes = varying.axes_to_open(workload, target)
    example = varying.best_example(workload, axes) if axes else workload.inputs
    program, _ = exported.export(workload, example, target, axes)
    target.enter("lowering")
    given = [*example.tensors(), *exported.state_of(workload)]

    def serialised(on_gpu: bool) -> tuple[bytearray, list[torch.Tensor]]:
        lowering = (OpenLowering if axes else Lowering)(program, on_gpu)
        if lowering.draws_random:
            raise Unsupported("the model draws random numbers, which an exported module cannot")
        forms = lowering.input_forms() if isinstance(lowering, OpenLowering) else _forms(given)
        weights = {id(tensor): tensor for tensor in lowering.weights}  # a tied one is kept once
        places = [list(weights).index(id(tensor)) for tensor in lowering.weights]

        def model(held: Any, inputs: Any, state: Any) -> Any:
            return lowering([held[place] for place in places], inputs + state, None)

        count = len(example.tensors())
        arguments = _forms(list(weights.values())), forms[:count], forms[count:]
        return jax.export.export(jax.jit(model))(*arguments).serialize(), list(weights.values())

    package = Package("jax", {"compiler_options": target.variant_options})
    try:
        module, weights = serialised(target.on_gpu)
    except Exception:
        if not target.on_gpu:
            raise
        module, weights = serialised(on_gpu=False)  # JAX does not serialise a call to cuDNN
        package.notices.append(notice("exported-without-cudnn"))
    (folder / "model.jax").write_bytes(module)
    numpy.savez(folder / "weights.npz", *map(_bytes_of, weights))
    return package


def _forms(tensors: list[torch.Tensor]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(tuple(t.shape), jax_dtype(t.dtype)) for t in tensors]


def _bytes_of(tensor: torch.Tensor) -> numpy.ndarray:
    """NumPy's files have no bfloat16, and the module knows each weight's dtype and shape."""
    host = tensor.detach().cpu().resolve_conj().contiguous()
    return host.as_strided([host.numel()], [1]).view(torch.uint8).numpy()
