"""Takes a model out of PyTorch by each route, and runs nothing."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import onnx
from torch.export import ExportedProgram

from crosspath.base.errors import reason_for
from crosspath.commands.portability.records import Lowerings, TryLowerings
from crosspath.paths.export import flatten
from crosspath.paths.onnx.translation import on_cpu, write_onnx
from crosspath.paths.xla.arrays import jax_dtype
from crosspath.paths.xla.lowering import Lowering
from crosspath.worker.runner import LoadedCase

_OPSET = 23


def try_lowerings(loaded: LoadedCase, request: TryLowerings) -> Lowerings:
    loaded.load(request.artifacts)
    loaded.workload.train = False
    routes: dict[str, Callable[[ExportedProgram], str]] = {
        "onnx": lambda program: _to_onnx(loaded, program),
        "stablehlo": lambda program: _to_stablehlo(loaded, program, ("cpu", "cuda", "rocm")),
        "tpu": lambda program: _to_stablehlo(loaded, program, ("tpu",)),
    }
    try:
        program, _ = flatten.export(loaded.workload, loaded.workload.inputs, loaded.target)
    except Exception as error:
        return dict.fromkeys(routes, (False, reason_for(error)))
    found = Lowerings()
    for name, route in reversed(routes.items()):  # ONNX last, since it moves the weights
        try:
            found[name] = True, route(program)
        except Exception as error:
            found[name] = False, reason_for(error)
    return found


def _to_onnx(loaded: LoadedCase, program: ExportedProgram) -> str:
    if loaded.target.device.type != "cpu":
        program = on_cpu(program, loaded.target.autocast)
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(program, _OPSET, file := Path(folder, "model.onnx"))
        nodes = onnx.load(file, load_external_data=False).graph.node
    foreign = sorted({f"{node.domain}.{node.op_type}" for node in nodes if node.domain})
    rest = f"; outside the standard: {', '.join(foreign)}" if foreign else ", all standard"
    return f"one graph of {len(nodes)} nodes at opset {_OPSET}{rest}"


def _to_stablehlo(loaded: LoadedCase, program: ExportedProgram, platforms: tuple[str, ...]) -> str:
    lowering = Lowering(program, on_gpu=False)
    given = [*loaded.workload.inputs.tensors(), *flatten.state_of(loaded.workload)]
    forms = (
        [jax.ShapeDtypeStruct(tuple(t.shape), jax_dtype(t.dtype)) for t in group]
        for group in (lowering.weights, given)
    )
    key = jax.eval_shape(lambda: jax.random.key(0)) if lowering.draws_random else None
    model = jax.jit(lambda weights, inputs, key: lowering(weights, inputs, key))
    text = jax.export.export(model, platforms=platforms)(*forms, key).mlir_module()
    calls = sorted(set(re.findall(r"custom_call @([\w.$]+)", text)))
    rest = f"; it calls {', '.join(calls)}" if calls else ", with no custom call"
    return f"one module of {text.count('stablehlo.')} ops for {', '.join(platforms)}{rest}"
