"""A workload as a serialized `jax.export` module, with its weights beside it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy
import torch
from torch.export import ExportedProgram

from crosspath.base.notices import Notice, notice
from crosspath.paths.contract import Target, Unsupported, Workload
from crosspath.paths.export.graph import ExportedGraph
from crosspath.paths.xla.arrays import jax_dtype, platform_of
from crosspath.paths.xla.lowering import Lowering
from crosspath.paths.xla.symbolic_shapes import SymbolicLowering


@dataclass
class Serialized:
    # It takes the weights, the inputs and the state, as three lists.
    module: bytearray
    weights: list[torch.Tensor]
    graph: ExportedGraph
    lowering: Lowering
    notices: list[Notice]

    def write(self, folder: Path) -> None:
        (folder / "model.jax").write_bytes(self.module)
        numpy.savez(folder / "weights.npz", *map(_bytes_of, self.weights))


def serialize(workload: Workload, target: Target) -> Serialized:
    graph = ExportedGraph(workload, target)
    program, example = graph.program, graph.example
    target.enter("lowering")
    given = [*example.tensors(), *workload.state()]

    def serialized(on_gpu: bool, *notices: Notice) -> Serialized:
        lowering = (SymbolicLowering if graph.axes else Lowering)(program, on_gpu)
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
        graph.shapes.read_guards()
        return Serialized(module.serialize(), weights, graph, lowering, [*notices])

    try:
        return serialized(target.on_gpu)
    except Exception:
        if not target.on_gpu:
            raise
        # JAX does not serialise a call to cuDNN.
        return serialized(False, notice("exported-without-cudnn"))


def _forms(tensors: list[torch.Tensor]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(tuple(t.shape), jax_dtype(t.dtype)) for t in tensors]


def _bytes_of(tensor: torch.Tensor) -> numpy.ndarray:
    """NumPy's files have no bfloat16, and the module knows each weight's dtype and shape."""
    host = tensor.detach().cpu().resolve_conj().contiguous()
    return host.as_strided([host.numel()], [1]).view(torch.uint8).numpy()


def describe_as_stablehlo(
    program: ExportedProgram, workload: Workload, platforms: tuple[str, ...]
) -> str:
    """Lowers it, and runs nothing."""
    lowering = Lowering(program, on_gpu=False)
    given = [*workload.inputs.tensors(), *workload.state()]
    forms = _forms(lowering.weights), _forms(given)
    key = jax.eval_shape(lambda: jax.random.key(0)) if lowering.draws_random else None
    model = jax.jit(lambda weights, inputs, key: lowering(weights, inputs, key))
    text = jax.export.export(model, platforms=platforms)(*forms, key).mlir_module()
    calls = sorted(set(re.findall(r"custom_call @([\w.$]+)", text)))
    rest = f"; it calls {', '.join(calls)}" if calls else ", with no custom call"
    return f"one module of {text.count('stablehlo.')} ops for {', '.join(platforms)}{rest}"
