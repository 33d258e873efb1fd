"""What the pages on kernels say alike."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from crosspath.analysis.comparability import is_comparable
from crosspath.base.text import listing, plural
from crosspath.records.kernels import Kernel, Limit, LooseOp
from crosspath.records.measurements import RunResult
from crosspath.reports.formatting import MISSING, NOT_DERIVED, is_noisy, problem, size

_MOST_OPS_NAMED = 8
# The parts of an op's name that tell a reader nothing.
_PADDING = re.compile(r"scaled_dot_product_|^native_|_legit(_no_training|_functional)?$|_for_cpu$")


def microseconds(milliseconds: float | None) -> str:
    if milliseconds is None:
        return MISSING
    return f"{1000 * milliseconds:.{1 if milliseconds < 0.00995 else 0}f}"


def bytes_moved(kernels: Sequence[Kernel]) -> int | None:
    """None if a kernel's are unknown. A further launch of a call is counted with that call.

    A copy that belongs to no op, as when a CUDA graph takes its inputs, is left out.
    """
    counts = [
        k.bytes_moved for k in kernels if not k.part_of and (k.kind != "copy" or k.bytes_moved)
    ]
    return None if None in counts else sum(filter(None, counts))


def flops(count: float | None) -> str:
    return size(None if count is None else int(count)).replace(" ", "").removesuffix("B")


def places(lines: Iterable[str]) -> str:
    """llama.py:42,43, for two lines of one file."""
    by_file: dict[str, list[int]] = {}
    for line in lines:
        file, _, number = line.rpartition(":")
        by_file.setdefault(PurePosixPath(file).name, []).append(int(number))
    return " ".join(f"{file}:{','.join(map(str, sorted(n)))}" for file, n in by_file.items())


def ops(names: Sequence[str]) -> str:
    counts = Counter(_PADDING.sub("", name.strip("_")) for name in names)
    return " ".join(name if count == 1 else f"{name}×{count}" for name, count in counts.items())


def computes(kernel: Kernel) -> str:
    """Its ops as the model has them."""
    return ops(kernel.written_as or kernel.ops)


def short_name(name: str) -> str:
    """Inductor's names list their ops, which are shown beside them."""
    return _PADDING.sub(
        "", re.sub(r"^(triton_[a-z]+|cpp)_fused.*(_\d+)$", r"\1\2", name).strip("_")
    )


def without_preamble(source: str) -> str:
    """Above a Triton kernel stand Inductor's imports and settings."""
    return source[max(0, source.find("@triton.jit")) :]


def limit_name(row: RunResult, limit: Limit) -> str:
    """A CPU launches nothing: what it loses between kernels is the overhead of calling them."""
    return "overhead" if limit == "launches" and row.device == "cpu" else limit


def bound_by(row: RunResult) -> str | None:
    """It rests on the latency. A run from an earlier release can hold it though disturbed."""
    return (
        limit_name(row, row.bottleneck.bound_by)
        if row.bottleneck.bound_by and is_comparable(row)
        else None
    )


def bound(row: RunResult) -> str | None:
    if not (row.bottleneck.bound_by and bound_by(row)):
        return None
    where = {
        "compute": "in kernels that the matmul rate limits",
        "memory": "in kernels that bandwidth limits",
        "launches": "between kernels, or in ones too small to fill the device",
    }[row.bottleneck.bound_by]
    share = row.bottleneck.time_by_limit[row.bottleneck.bound_by]
    return f"bound by {bound_by(row)}: {share:.0%} of a call is {where}"


def above_latency(row: RunResult, total_ms: float | None) -> Iterator[str]:
    if total_ms and row.timing.latency_ms and total_ms > row.timing.latency_ms.median:
        yield (
            "its kernels' times add up to more than a call's latency, since they are taken later, "
            "while each kernel is watched"
        )


def remarks(row: RunResult) -> Iterator[str]:
    if row.status != "ok":
        yield problem(row)
    yield from row.warnings
    yield from row.notes
    yield from row.listing.kernel_notes
    yield from above_latency(row, sum(kernel.time_ms or 0 for kernel in row.listing.kernels or ()))
    if is_noisy(row):
        yield NOT_DERIVED
    if row.listing.kernels is None and row.status == "ok":
        yield f"no kernels: {row.missing.get('kernels', 'they were not captured')}"
    if outside := sum(kernel.outside_graphs for kernel in row.listing.kernels or ()):
        yield f"{plural(outside, 'kernel')} ran in eager, outside any graph"
    if unplaced := [op for op in row.listing.loose_ops if not op.folded]:
        yield f"could not be placed in a kernel: {_loose(unplaced)}"
    if folded := [op for op in row.listing.loose_ops if op.folded]:
        yield f"in no kernel and depending on no input, so folded or rewritten: {_loose(folded)}"


def roofline(rows: Sequence[RunResult]) -> str:
    found = next((row.bottleneck.roofline for row in rows if row.bottleneck.roofline), None)
    if found is None:
        return ""
    bandwidth, rate = (size(int(n)) for n in (found.bytes_per_s, found.flops_per_s))
    return (
        f"This device was measured at {bandwidth}/s and {rate[:-1]}FLOP/s. Bytes and FLOPs are "
        "counted from shapes, so a kernel whose data stays in a cache can pass 100% of its limit."
    )


def _loose(listed: Sequence[LooseOp]) -> str:
    named = list(dict.fromkeys(f"{o.op} ({places([o.line])})" if o.line else o.op for o in listed))
    more = len(named) - _MOST_OPS_NAMED
    return ", ".join(named[:_MOST_OPS_NAMED]) + (f" and {more} more" if more > 0 else "")


def host_parts(row: RunResult) -> str | None:
    """None unless the host is what binds."""
    host = row.host
    if not (host.host_share and host.host_share > 0.5 and is_comparable(row)):
        return None
    own = {
        "guards": host.guard_ms,
        "Python around the graph": host.python_ms,
        "launches": host.launch_ms,
    }
    on_host = sum(ms or 0 for ms in own.values())
    parts = own | {"kernels": on_host / host.host_share - on_host}
    return listing([f"{microseconds(ms or 0)} µs in {name}" for name, ms in parts.items()])
