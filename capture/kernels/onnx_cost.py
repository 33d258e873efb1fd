"""ONNX Runtime's profile, and the bytes and FLOPs of each node in it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import onnx

from crosspath.capture import flop_counts
from crosspath.records.kernels import Kernel

_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape"}
MOVES = _VIEWS | {
    *("Transpose", "Concat", "Split", "Slice", "Cast", "Expand", "Pad", "Tile", "ConstantOfShape"),
    *("ReorderInput", "ReorderOutput", "MemcpyFromHost", "MemcpyToHost"),
}
MATMUL = re.compile(r"Gemm|MatMul|Conv|Attention|Einsum")
_UNCOUNTED = {"If", "Loop", "Scan", "TopK", "Einsum", "LSTM", "GRU", "RNN", "DFT", "Resize"}
_CPU = "CPUExecutionProvider"


class Form(NamedTuple):
    dtype: str
    shape: list[int]

    @property
    def size(self) -> int:
        digits = re.search(r"\d+", self.dtype)
        bits = int(digits[0]) if digits else {"float": 32, "double": 64}.get(self.dtype, 8)
        return math.prod(self.shape) * bits // 8


@dataclass(frozen=True)
class Ran:
    name: str
    op: str
    provider: str
    milliseconds: float
    inputs: list[Form]
    outputs: list[Form]


def read_profile(file: Path, calls: int) -> list[Ran]:
    """The nodes in the order in which they first ran, each with its time in a typical call."""
    events: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for event in json.loads(file.read_text()):
        if event["cat"] == "Node" and "provider" in event["args"]:
            events[event["name"].removesuffix("_kernel_time")].append(event)
    return [
        Ran(
            name,
            args["op_name"],
            args["provider"],
            median(event["dur"] for event in each) / 1000 * len(each) / calls,
            *(_forms(args.get(f"{side}_type_shape", [])) for side in ("input", "output")),
        )
        for name, each in events.items()
        for args in [each[0]["args"]]
    ]


def kernel_for(ran: Ran, node: onnx.NodeProto, weights: Mapping[str, onnx.TensorProto]) -> Kernel:
    inputs = _with_packed_weights(ran, node, weights)
    read, written = sum(form.size for form in inputs), sum(form.size for form in ran.outputs)
    if ran.op in _VIEWS:
        read = written = 0
    elif ran.op.startswith(("Gather", "Slice")):
        read -= max(0, inputs[0].size - written)
    on_cpu, moves, multiplies = ran.provider == _CPU, ran.op in MOVES, MATMUL.search(ran.op)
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
        time_ms=ran.milliseconds if on_cpu else None,
    )


def _forms(listed: list[dict[str, list[int]]]) -> list[Form]:
    return [Form(dtype.lower(), shape) for entry in listed for dtype, shape in entry.items()]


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
