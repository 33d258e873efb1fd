"""What sets a comparison's rows against each other."""

import math
from collections.abc import Sequence

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.records.measurements import RunResult


def compare_with_eager(rows: Sequence[RunResult]) -> None:
    eager = next((row for row in rows if row.is_eager and row.timing.latency_ms), None)
    for row in rows:
        if row is eager or row.timing.latency_ms is None:
            continue
        if row.status == "wrong":
            row.missing["versus_eager"] = "a wrong answer is not ranked"
        elif eager is None:
            row.missing["versus_eager"] = "eager was not timed"
        elif not (is_comparable(row) and is_comparable(eager)):
            row.missing["versus_eager"] = "the timing was disturbed"
        else:
            row.speedups.speedup = stats.speedup(
                row.timing.samples_ms, eager.timing.samples_ms, bool(row.timing.interleaved)
            )
            row.speedups.versus_eager = stats.verdict(row.speedups.speedup)
            if row.speedups.versus_eager == "faster" and row.compilation.compile_s:
                saved_ms = row.timing.latency_ms.median * (row.speedups.speedup.median - 1)
                row.speedups.payback_calls = math.ceil(1000 * row.compilation.compile_s / saved_ms)
            else:
                row.missing["payback_calls"] = "it is not faster than eager"


def speedup_over(row: RunResult, plain: RunResult) -> stats.Interval | None:
    if is_comparable(row) and is_comparable(plain) and row.status != "wrong":
        paired = bool(row.timing.interleaved)
        return stats.speedup(row.timing.samples_ms, plain.timing.samples_ms, paired)
    return None


def compare_with_unquantized(row: RunResult, plain: RunResult) -> None:
    row.speedups.speedup_by_quantizing = speedup_over(row, plain)
    matmuls = [kernel for kernel in row.listing.kernels or () if kernel.low_precision is not None]
    if work := sum(kernel.flops or 0 for kernel in matmuls):
        row.speedups.low_precision_share = (
            sum(k.flops or 0 for k in matmuls if k.low_precision) / work
        )
