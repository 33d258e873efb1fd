"""A workload as a serialised `jax.export` module, with its weights beside it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy
import torch

from crosspath.base.notices import Notice, notice
from crosspath.paths.contract import Target, Unsupported, Workload
from crosspath.paths.export import dynamic_shapes, flatten
from crosspath.paths.xla.arrays import jax_dtype, platform_of
from crosspath.paths.xla.lowering import Lowering
from crosspath.paths.xla.symbolic_shapes import SymbolicLowering


@dataclass
class Serialized:
    # It takes the weights, the inputs and the state, as three lists.
    module: bytearray
    weights: list[torch.Tensor]
    signature: flatten.Signature
    shapes: dynamic_shapes.AcceptedShapes
    lowering: Lowering
    notices: list[Notice]

    def write(self, folder: Path) -> None:
        (folder / "model.jax").write_bytes(self.module)
        numpy.savez(folder / "weights.npz", *map(_bytes_of, self.weights))


def serialize(workload: Workload, target: Target) -> Serialized:
    axes = dynamic_shapes.dims_to_mark(workload, target)
    example = dynamic_shapes.best_example(workload, axes) if axes else workload.inputs
    program, signature = flatten.export(workload, example, target, axes)
    shapes = dynamic_shapes.AcceptedShapes(workload, target, example, program, signature, axes)
    target.enter("lowering")
    given = [*example.tensors(), *flatten.state_of(workload)]

    def serialised(on_gpu: bool, *notices: Notice) -> Serialized:
        lowering = (SymbolicLowering if axes else Lowering)(program, on_gpu)
        if lowering.draws_random:
            raise Unsupported("the model draws random numbers, which an exported module cannot")
        forms = lowering.input_forms() if isinstance(lowering, SymbolicLowering) else _forms(given)
        by_id = {id(tensor): tensor for tensor in lowering.weights}  # a tied one is kept once
        places = [list(by_id).index(id(tensor)) for tensor in lowering.weights]

        def model(held: Any, inputs: Any, state: Any) -> Any:
            return lowering([held[place] for place in places], inputs + state, None)

        count, weights = len(example.tensors()), list(by_id.values())
        export = jax.export.export(jax.jit(model), platforms=[platform_of(target.device)])
        module = export(_forms(weights), forms[:count], forms[count:])
        shapes.read_guards()
        return Serialized(module.serialize(), weights, signature, shapes, lowering, [*notices])

    try:
        return serialised(target.on_gpu)
    except Exception:
        if not target.on_gpu:
            raise
        # JAX does not serialise a call to cuDNN.
        return serialised(False, notice("exported-without-cudnn"))


def _forms(tensors: list[torch.Tensor]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(tuple(t.shape), jax_dtype(t.dtype)) for t in tensors]


def _bytes_of(tensor: torch.Tensor) -> numpy.ndarray:
    """NumPy's files have no bfloat16, and the module knows each weight's dtype and shape."""
    host = tensor.detach().cpu().resolve_conj().contiguous()
    return host.as_strided([host.numel()], [1]).view(torch.uint8).numpy()
