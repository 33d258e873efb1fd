"""Quantized and grouped matmuls as ONNX ops."""

from collections.abc import Callable
from typing import Any

import onnx
import onnxscript
import torch
from onnx import TensorProto
from torch.export import ExportedProgram

import crosspath.models.workload.quantised  # noqa: F401  (it defines crosspath::int4_linear)

# ONNX Runtime's own op, of which the exporter knows nothing until it is described.
_Schema = onnx.defs.OpSchema
_MICROSOFT = onnxscript.values.Opset("com.microsoft", 1)
# transformers has an op of its own for the dtypes that torch's cannot be traced in.
_NAMES = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")

op: Any = onnxscript.opset20
onnx.defs.register_schema(
    _Schema(
        "MatMulNBits",
        "com.microsoft",
        1,
        inputs=[_Schema.FormalParameter(*pair) for pair in (("A", "T"), ("B", "C"), ("S", "T"))],
        outputs=[_Schema.FormalParameter("Y", "T")],
        type_constraints=[
            ("T", ["tensor(float)", "tensor(float16)", "tensor(bfloat16)"], ""),
            ("C", ["tensor(uint8)"], ""),
        ],
        attributes=[
            _Schema.Attribute(name, _Schema.AttrType.INT)
            for name in ("K", "N", "bits", "block_size")
        ],
    )
)


def _int8(left: Any, right: Any) -> Any:
    """Unsigned on both sides: with one side signed, CPUs without VNNI saturate."""
    zero = op.Cast(op.Constant(value_int=128), to=TensorProto.UINT8)

    def unsigned(codes: Any) -> Any:
        wide = op.Cast(codes, to=TensorProto.INT16)
        return op.Cast(op.Add(wide, op.Cast(zero, to=TensorProto.INT16)), to=TensorProto.UINT8)

    return op.MatMulInteger(unsigned(left), unsigned(right), zero, zero)


def _fp8(
    left: Any,
    right: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: int = TensorProto.FLOAT,
    use_fast_accum: bool = False,
) -> Any:
    wide = (op.Cast(codes, to=TensorProto.FLOAT) for codes in (left, right))
    matmul = op.Mul(op.Mul(op.MatMul(*wide), scale_a), scale_b)
    if bias is not None:
        matmul = op.Add(matmul, op.Cast(bias, to=TensorProto.FLOAT))
    return op.Cast(matmul, to=out_dtype)


def _int4(rows: Any, codes: Any, scales: Any) -> Any:
    (outputs, groups), inputs = scales.shape, 2 * codes.shape[1]
    blocks = op.Reshape(codes, op.Constant(value_ints=[outputs, groups, -1]))
    sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": inputs // groups}
    return _MICROSOFT.MatMulNBits(rows, blocks, scales, **sizes)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._int_mm.default: _int8,
    torch.ops.aten._scaled_mm.default: _fp8,
    torch.ops.crosspath.int4_linear.default: _int4,
}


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
