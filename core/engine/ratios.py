"""What sets a comparison's rows against each other."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from crosspath.base import stats
from crosspath.base.notices import notice
from crosspath.base.records import RAN, RunResult
from crosspath.engine.comparison import Comparison
from crosspath.engine.jobs import note
from crosspath.reports.figures import is_comparable

_FIGURES = ("error", "latency_ms", "compile_s", "peak_memory_bytes", "kernel_count", "kernels")


def set_against_each_other(comparison: Comparison[RunResult]) -> None:
    rows = {job.case: job.row for job in comparison.jobs}
    compare_with_eager(list(rows.values()))
    for case, row in rows.items():
        if case.quantize:
            compare_with_unquantised(row, rows[replace(case, quantize=None)])
        if case.path.forbids_libraries and row.status in RAN:
            confirm_no_library(row)
        for figure in _FIGURES:
            if getattr(row, figure) is None:
                row.missing.setdefault(figure, f"the row is {row.status}")


def compare_with_eager(rows: Sequence[RunResult]) -> None:
    eager = next((row for row in rows if row.is_eager and row.latency_ms), None)
    for row in rows:
        if row is eager or row.latency_ms is None:
            continue
        if row.status == "wrong":
            row.missing["versus_eager"] = "a wrong answer is not ranked"
        elif eager is None:
            row.missing["versus_eager"] = "eager was not timed"
        elif not (is_comparable(row) and is_comparable(eager)):
            row.missing["versus_eager"] = "the timing was disturbed"
        else:
            row.speedup = stats.speedup(row.samples_ms, eager.samples_ms, bool(row.interleaved))
            row.versus_eager = stats.verdict(row.speedup)
            if row.versus_eager == "faster" and row.compile_s:
                saved_ms = row.latency_ms.median * (row.speedup.median - 1)
                row.payback_calls = math.ceil(1000 * row.compile_s / saved_ms)
            else:
                row.missing["payback_calls"] = "it is not faster than eager"


def compare_with_unquantised(row: RunResult, plain: RunResult) -> None:
    if is_comparable(row) and is_comparable(plain) and row.status != "wrong":
        paired = bool(row.interleaved)
        row.speedup_by_quantizing = stats.speedup(row.samples_ms, plain.samples_ms, paired)
    matmuls = [kernel for kernel in row.kernels or () if kernel.low_precision is not None]
    if work := sum(kernel.flops or 0 for kernel in matmuls):
        row.low_precision_share = sum(k.flops or 0 for k in matmuls if k.low_precision) / work


def confirm_no_library(row: RunResult) -> None:
    left = Counter(
        f"{kernel.name} ({', '.join(filter(None, [kernel.library, *kernel.lines[:1]]))})"
        for kernel in row.kernels or ()
        if kernel.kind == "library" and not kernel.part_of
    )
    row.took_effect &= bool(row.kernels) and not left
    if not row.kernels:
        note(row, notice("libraries-unknown"))
    elif left:
        named = ", ".join(f"{count} × {kernel}" for kernel, count in left.items())
        note(row, notice("libraries-left", kernels=named))
    else:
        note(row, notice("no-libraries", launches=len(row.kernels)))
