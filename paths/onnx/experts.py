"""The grouped matmul of a mixture of experts, as ONNX ops."""

from collections.abc import Callable
from typing import Any

import onnxscript
from onnx import TensorProto
from torch.export import ExportedProgram

op: Any = onnxscript.opset20
# transformers has an op of its own for the dtypes that torch's cannot be traced in.
_NAMES = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _grouped_product(
    rows: Any, weights: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Each expert multiplies only its own rows, whose number ONNX can leave to the data."""
    if offs is None and bias is None:
        return op.MatMul(rows, weights)
    if bias is not None or (len(rows.shape), len(weights.shape)) != (2, 3):
        raise ValueError("a grouped matmul is translated only for rows and a stack of weights")
    ends, start, parts = op.Cast(offs, to=TensorProto.INT64), _ints(0), []
    for expert in range(weights.shape[0]):
        end = op.Slice(ends, _ints(expert), _ints(expert + 1))
        own = op.Gather(weights, op.Constant(value_int=expert), axis=0)
        parts.append(op.MatMul(op.Slice(rows, start, end, _ints(0)), own))
        start = end
    unused = op.Sub(op.Shape(rows, start=0, end=1), start)
    return op.Pad(op.Concat(*parts, axis=0), op.Concat(_ints(0, 0), unused, _ints(0), axis=0))


def translations_for(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """By what the graph holds, since one of the ops exists only once its library is loaded."""
    return {n.target: _grouped_product for n in program.graph.nodes if str(n.target) in _NAMES}
