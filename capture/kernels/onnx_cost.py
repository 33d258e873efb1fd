"""ONNX Runtime's profile, and the bytes and FLOPs of each node in it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import onnx

from crosspath.capture import flop_counts
from crosspath.capture.kernels.launches import span_finder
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
    # None on a GPU, where the profile has only the time that the host took to ask for it.
    milliseconds: float | None
    inputs: list[Form]
    outputs: list[Form]
    # When the host was in it, in microseconds of the profile.
    spans: list[tuple[int, int]]


def read_profile(file: Path, calls: int) -> list[Ran]:
    """The nodes in the order in which they first ran, each with its time in a typical call."""
    events: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for event in json.loads(file.read_text()):
        if event["cat"] == "Node" and "provider" in event["args"]:
            events[event["name"].removesuffix("_kernel_time")].append(event)
    return [_ran(name, each, calls) for name, each in events.items()]


def _ran(name: str, events: list[dict[str, Any]], calls: int) -> Ran:
    args = events[0]["args"]
    milliseconds = median(event["dur"] for event in events) / 1000 * len(events) / calls
    return Ran(
        name,
        args["op_name"],
        args["provider"],
        milliseconds if args["provider"] == _CPU else None,
        _forms(args.get("input_type_shape", [])),
        _forms(args.get("output_type_shape", [])),
        [(event["ts"], event["ts"] + event["dur"]) for event in events],
    )


def with_gpu_times(
    ran: list[Ran], launches: Sequence[tuple[float, float]], calls: int
) -> list[Ran] | None:
    """Each launch is a moment of the profile with its milliseconds, and belongs to the node that
    the host was in. None if the two profilers' clocks disagree, which leaves some in no node."""
    runs = [(at, *span) for at, node in enumerate(ran) for span in node.spans]
    # The profile cuts a start and a length each to whole microseconds.
    run_at = span_finder([(start, end + 2, number) for number, (_, start, end) in enumerate(runs)])
    times = [0.0] * len(runs)
    for moment, milliseconds in launches:
        if (number := run_at(moment)) is None:
            return None
        times[number] += milliseconds
    by_node = defaultdict(list)
    for (at, *_), milliseconds in zip(runs, times, strict=True):
        by_node[at].append(milliseconds)
    return [
        replace(node, milliseconds=median(by_node[at]) * len(node.spans) / calls)
        if node.milliseconds is None
        else node
        for at, node in enumerate(ran)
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
        time_ms=ran.milliseconds,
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
