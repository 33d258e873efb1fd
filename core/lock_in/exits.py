"""The worker that takes a model out of PyTorch by each route, and runs nothing."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import onnx
from torch.export import ExportedProgram

from crosspath.measure.bench import Bench
from crosspath.measure.plans import Plan
from crosspath.paths import exported
from crosspath.paths.onnx.translation import on_cpu, write_onnx
from crosspath.paths.xla.arrays import jax_dtype
from crosspath.paths.xla.lowering import Lowering
from crosspath.workers.messages import reason_for

_OPSET = 23


class Exits(Bench):
    def try_routes(self, plan: Plan) -> dict[str, tuple[bool, str]]:
        """For each route, whether the model took it, and what came out or what stopped it."""
        self.load(plan)
        self.workload.train = False
        routes: dict[str, Callable[[ExportedProgram], str]] = {
            "onnx": self._to_onnx,
            "stablehlo": lambda program: self._to_stablehlo(program, ("cpu", "cuda", "rocm")),
            "tpu": lambda program: self._to_stablehlo(program, ("tpu",)),
        }
        try:
            program, _ = exported.export(self.workload, self.workload.inputs, self.target)
        except Exception as error:
            return dict.fromkeys(routes, (False, reason_for(error)))
        found = {}
        for name, route in reversed(routes.items()):  # ONNX last, since it moves the weights
            try:
                found[name] = True, route(program)
            except Exception as error:
                found[name] = False, reason_for(error)
        return found

    def _to_onnx(self, program: ExportedProgram) -> str:
        if self.target.device.type != "cpu":
            program = on_cpu(program, self.target.autocast)
        with tempfile.TemporaryDirectory() as folder:
            write_onnx(program, _OPSET, file := Path(folder, "model.onnx"))
            nodes = onnx.load(file, load_external_data=False).graph.node
        foreign = sorted({f"{node.domain}.{node.op_type}" for node in nodes if node.domain})
        rest = f"; outside the standard: {', '.join(foreign)}" if foreign else ", all standard"
        return f"one graph of {len(nodes)} nodes at opset {_OPSET}{rest}"

    def _to_stablehlo(self, program: ExportedProgram, platforms: tuple[str, ...]) -> str:
        lowering = Lowering(program, on_gpu=False)
        given = [*self.workload.inputs.tensors(), *exported.state_of(self.workload)]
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
