"""Whose fault it is: each stage of a compiler is run without the later ones, in order."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.paths.contract import Compiled, Inputs, Outcome, Target, Workload
from crosspath.paths.dynamo import Dynamo
from crosspath.paths.export import flatten
from crosspath.records.path_info import PathInfo

# Runs a traced graph on its arguments.
GraphRunner = Callable[..., Any]
FlatRunner = Callable[[ExportedProgram, list[Tensor]], Sequence[Tensor]]


class CannotTell(Exception):
    """The means of checking a stage failed, and not the stage."""


@dataclass(frozen=True)
class CompilerStage:
    name: str
    prepare: Callable[[Workload, Target], Compiled]


def first_stage(
    path: PathInfo, run_graph: GraphRunner = fx.GraphModule.__call__
) -> CompilerStage | None:
    """The one that reads the model's Python. None if the path does not declare one."""
    if path.exports:
        return CompilerStage(
            "torch.export", partial(_GraphStage, lambda p, given: run_graph(p.module(), *given))
        )
    if path.takes_compile_options:
        return CompilerStage(
            "Dynamo", partial(_under_dynamo, lambda graph, _: partial(run_graph, graph))
        )
    return None


def later_stages(path: PathInfo, opset: int) -> tuple[list[CompilerStage], str]:
    """Those that can be checked, and the name of the last, which is left if they are right."""
    decomposed = CompilerStage("torch.export", partial(_GraphStage, _decomposed))
    autograd = CompilerStage("AOTAutograd", partial(_under_dynamo, "aot_eager"))
    return {
        "inductor": ([autograd], "Inductor"),
        "onnx": (
            [
                decomposed,
                CompilerStage(
                    "ONNX exporter", partial(_GraphStage, partial(_by_the_standard, opset))
                ),
            ],
            "ONNX Runtime",
        ),
        "xla": (
            [
                CompilerStage("torch.export", partial(_GraphStage, _as_lowered)),
                CompilerStage("our lowering", partial(_GraphStage, _op_by_op)),
            ],
            "XLA",
        ),
    }.get(path.compiler, ([], path.name))


def _under_dynamo(backend: Any, workload: Workload, target: Target) -> Compiled:
    options = CompileOptions(target.compile_options)
    return Dynamo(workload, target, options, options.compile(workload.module, backend))


class _GraphStage(Compiled):
    """An exported graph, run once by other means. It has no backward pass."""

    def __init__(self, run: FlatRunner, workload: Workload, target: Target) -> None:
        self._run, self._state = run, flatten.state_of(workload)
        self._program, self._signature = flatten.export(workload, workload.inputs, target)

    def bind(self, inputs: Inputs) -> list[Tensor]:
        return [tensor.detach() for tensor in (*inputs.tensors(), *self._state)]

    def call(self, bound: list[Tensor]) -> Sequence[Tensor]:
        return self._run(self._program, bound)

    def read(self, raw: Sequence[Tensor]) -> Outcome:
        return self._signature.outcome(raw)

    def reset(self) -> None:
        raise NotImplementedError


def _decomposed(program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    return program.run_decompositions({}).module()(*given)


def _as_lowered(program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    """With those of torch's decompositions that the lowering starts from."""
    from crosspath.paths.xla.lowering import Lowering

    return Lowering(program, on_gpu=False).program.module()(*given)


def _by_the_standard(opset: int, program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    """ONNX's reference evaluator, which shares no code with ONNX Runtime."""
    import numpy
    from onnx.reference import ReferenceEvaluator

    from crosspath.paths.onnx.translation import input_name, on_cpu, write_onnx

    with tempfile.TemporaryDirectory() as folder:
        write_onnx(on_cpu(program, False), opset, file := Path(folder, "model.onnx"))
        try:
            feeds = {input_name(index): tensor.cpu().numpy() for index, tensor in enumerate(given)}
            results: Any = ReferenceEvaluator(str(file)).run(None, feeds)
        except IndexError:  # it refuses an index out of range, as eager does
            raise
        except Exception as error:
            raise CannotTell(f"ONNX's reference evaluator raised {type(error).__name__}") from error
    return [torch.from_numpy(numpy.array(result)) for result in results]


def as_jax_function(program: ExportedProgram, device: Any) -> Callable[..., Any]:
    from crosspath.paths.xla.arrays import to_jax
    from crosspath.paths.xla.lowering import Lowering

    lowering = Lowering(program, on_gpu=device.platform != "cpu")
    weights = [to_jax(tensor, device) for tensor in lowering.weights]
    return lambda *arrays: lowering(weights, arrays, None)


def _op_by_op(program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    """Outside `jit`, XLA has nothing to fuse or rewrite."""
    from crosspath.paths.xla.arrays import to_jax, to_torch
    from crosspath.paths.xla.path import find_device

    device = find_device(given[0].device if given else torch.device("cpu"))
    results = as_jax_function(program, device)(*(to_jax(tensor, device) for tensor in given))
    return [to_torch(result) for result in results]
