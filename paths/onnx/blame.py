"""For `reduce`: the stages before ONNX Runtime, and the lines that reach it from plain PyTorch."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor
from torch.export import ExportedProgram

from crosspath.models.workload.workload import Workload
from crosspath.paths.contract import CannotTell, Repro, Stages, Target
from crosspath.paths.export.graph import graph_stage
from crosspath.paths.onnx.options import NO_TELEMETRY
from crosspath.paths.onnx.translation import LATEST_OPSET, input_name, on_cpu, write_onnx


def stages(details: dict[str, Any]) -> Stages:
    exporter = partial(_by_the_standard, details.get("opset", LATEST_OPSET))
    checked = [graph_stage("torch.export", _decomposed), graph_stage("ONNX exporter", exporter)]
    return Stages(checked, "ONNX Runtime")


def repro(workload: Workload, target: Target, details: dict[str, Any]) -> Repro:
    opset = details.get("opset", LATEST_OPSET)
    return Repro(
        [
            f"onnx = torch.onnx.export(model, inputs, opset_version={opset}, verbose=False)",
            "return onnx(*inputs)",
        ],
        [*NO_TELEMETRY.splitlines(), "import onnxruntime, onnxscript"],
        ["onnxscript", "onnxruntime"],
    )


def _decomposed(program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    return program.run_decompositions({}).module()(*given)


def _by_the_standard(opset: int, program: ExportedProgram, given: list[Tensor]) -> Sequence[Tensor]:
    """ONNX's reference evaluator, which shares no code with ONNX Runtime."""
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
