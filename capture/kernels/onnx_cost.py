"""The bytes and FLOPs of each node in ONNX Runtime's profile."""

import math
import re
from collections.abc import Mapping

import onnx

from crosspath.capture import flop_counts
from crosspath.capture.kernels.onnx_profile import CPU_PROVIDER, Form, Ran
from crosspath.records.kernels import Kernel

_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape"}
MOVES = _VIEWS | {
    *("Transpose", "Concat", "Split", "Slice", "Cast", "Expand", "Pad", "Tile", "ConstantOfShape"),
    *("ReorderInput", "ReorderOutput", "MemcpyFromHost", "MemcpyToHost"),
}
MATMUL = re.compile(r"Gemm|MatMul|Conv|Attention|Einsum")
_UNCOUNTED = {"If", "Loop", "Scan", "TopK", "Einsum", "LSTM", "GRU", "RNN", "DFT", "Resize"}


def kernel_for(ran: Ran, node: onnx.NodeProto, weights: Mapping[str, onnx.TensorProto]) -> Kernel:
    inputs = _with_packed_weights(ran, node, weights)
    read, written = sum(form.size for form in inputs), sum(form.size for form in ran.outputs)
    if ran.op in _VIEWS:
        read = written = 0
    elif ran.op.startswith(("Gather", "Slice")):
        read -= max(0, inputs[0].size - written)
    on_cpu, moves, multiplies = ran.provider == CPU_PROVIDER, ran.op in MOVES, MATMUL.search(ran.op)
    library = ran.provider.removesuffix("ExecutionProvider")
    if on_cpu:
        library = "MLAS" if multiplies else "ONNX Runtime"
    is_low_precision = any(form.size <= math.prod(form.shape) for form in inputs[:2])
    return Kernel(
        name=f"{ran.op} {ran.name}",
        kind="copy" if moves else "library",
        library=None if moves else library,
        language="onnx",
        bytes_read=read,
        bytes_written=written,
        flops=_flops(ran.op, node, inputs, ran.outputs),
        low_precision=is_low_precision if multiplies else None,
        time_ms=ran.milliseconds,
    )


def _with_packed_weights(
    ran: Ran, node: onnx.NodeProto, weights: Mapping[str, onnx.TensorProto]
) -> list[Form]:
    """The profile leaves out a weight that the kernel has packed for itself."""
    forms, profiled = [], list(ran.inputs)
    for name in filter(None, node.input):
        if name in weights:
            dtype = onnx.TensorProto.DataType.Name(weights[name].data_type).lower()
            forms.append(Form(dtype, list(weights[name].dims)))
            if profiled and profiled[0].shape == forms[-1].shape:
                profiled.pop(0)
        elif profiled:
            forms.append(profiled.pop(0))
    return forms


def _flops(op: str, node: onnx.NodeProto, inputs: list[Form], outputs: list[Form]) -> int | None:
    if op in MOVES or op.startswith(("Gather", "Scatter", "Range")):
        return 0
    if op in _UNCOUNTED or not inputs or not outputs:
        return None
    count, shapes = math.prod(outputs[0].shape), [form.shape for form in inputs]
    if "Attention" in op:
        # It works out the scores of masked pairs too.
        is_plain = op == "Attention" and not node.domain and len(shapes[0]) == 4
        return flop_counts.attention(shapes[:3], causal=False) if is_plain else None
    if "Conv" in op:
        spread = math.prod(shapes[0]) if "Transpose" in op else count
        return 2 * spread * math.prod(shapes[2 if op == "QLinearConv" else 1][1:])
    if MATMUL.search(op):
        transposed = any(a.name == "transA" and a.i for a in node.attribute)
        return 2 * count * shapes[0][-2 if transposed else -1]
    each = flop_counts.flops_an_element(op)
    return each * max(count, math.prod(shapes[0])) if each else count
