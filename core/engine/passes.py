"""The passes of `run`, which other commands pick from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from crosspath.analysis.roofline import classify_bound, share_out_host_time
from crosspath.analysis.speedups import compare_with_eager, compare_with_unquantized, speedup_over
from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.engine.jobs import Job, compile_with, fill, note
from crosspath.engine.schedule import Comparison
from crosspath.engine.timing import time_in_rounds
from crosspath.records.checks import RAN, worst_status
from crosspath.records.measurements import RunResult
from crosspath.runtime.protocol import Failure, Request
from crosspath.runtime.requests import (
    Compile,
    Inspect,
    ListKernels,
    MeasureRoofline,
    SendCalls,
    SplitHostTime,
    Verify,
)

_FIGURES = ("error", "latency_ms", "compile_s", "peak_memory_bytes", "kernel_count", "kernels")


def verify(job: Job[RunResult], request: Request[Any] | None = None) -> None:
    case, row = job.case, job.row
    try:
        compile_with(job, request or Verify(job.artifacts))
    finally:
        row.compilation.compile_overlapped = job.overlapped
        row.compilation.complexity = case.path.complexity
    row.missing["latency_ms"] = "the run was stopped before this row was timed"
    if case.ranks > 1:
        code = "gpu-ranks" if case.on_gpu else "cpu-ranks"
        note(row, notice(code, ranks=case.ranks, threads=case.threads))
        if case.threads < case.ranks and not case.on_gpu:
            note(row, notice("ranks-wait"))
        if row.status == "wrong":
            row.missing["location"] = "if it is ok without --ranks, check the model's plan"


def verify_on_all_calls(job: Job[Any]) -> None:
    verify(job)
    send_calls(job)


def send_calls(job: Job[Any]) -> None:
    """A call that is not right gives the row its status."""
    row = job.row
    if job.calls is None or row.status not in ("ok", "unverified"):
        return
    job.show("sending the other calls")
    found, took_effect, compiles = job.ask(SendCalls(job.calls, job.artifacts.traits))
    fill(row, found)
    row.compilation.took_effect &= took_effect
    row.compilation.compiles = compiles
    steps = found.records[0].steps
    if (status := worst_status(step.status for step in steps)) != "ok":
        step = next(step for step in steps if step.status == status)
        row.status, row.reason = status, f"on the call {step.label}: {step.reason}"


def time(comparison: Comparison[RunResult], seconds: float) -> None:
    comparison.show("timing")
    for job in comparison.alive:
        del job.row.missing["latency_ms"]
    for job, found in time_in_rounds(comparison.alive, seconds).items():
        (timing,) = found.records
        timing.interleaved = comparison.interleaved
        if timing.latency_ms is None:
            found.missing["latency_ms"] = "it kept compiling while the clock ran"
        elif (tokens := job.artifacts.model.tokens) and not job.artifacts.traits.traffic.mix:
            timing.tokens_per_s = 1000 * tokens / timing.latency_ms.median
        fill(job.row, found)


def split_host_time(comparison: Comparison[RunResult]) -> None:
    for job in comparison.alive:
        if job.case.ranks == 1:  # ranks would have to agree on each call
            or_missing(job, SplitHostTime(), ("guard_ms",))


def inspect(comparison: Comparison[RunResult]) -> None:
    comparison.show("counting kernels and memory")
    # On a GPU this times kernels, and so is done alone.
    at_once = 1 if comparison.jobs[0].case.on_gpu else comparison.session.settings.jobs
    each = partial(or_missing, request=Inspect(), figures=("peak_memory_bytes", "kernel_count"))
    comparison.session.pool.each(each, comparison.alive, at_once)


def list_kernels(comparison: Comparison[RunResult], stages: bool) -> None:
    comparison.show("reading and timing kernels")
    for job in comparison.alive:
        or_missing(job, ListKernels(stages), ("kernels",))
        share_out_host_time(job.row)
        if job.case.ranks > 1 and job.row.listing.collectives is None:
            unseen = "none was seen in a call, as happens when a CUDA graph replays it"
            job.row.missing["collectives"] = job.row.missing.get("kernels", unseen)


def measure_roofline(comparison: Comparison[RunResult]) -> None:
    if not (listed := [job for job in comparison.alive if job.row.listing.kernels]):
        return
    # Ranks measure it side by side, so theirs is not the device's own.
    keep = not (listed[0].row.disturbed or listed[0].case.ranks > 1)
    session = comparison.session
    cache = session.pool.scratch if session.settings.cold else session.settings.cache
    try:
        roofline = listed[0].ask(MeasureRoofline(cache, keep))
        for job in listed:
            classify_bound(job.row, roofline)
    except Failure as failure:
        for job in listed:
            job.row.missing["bound_by"] = f"the device was not measured: {failure.reason}"


def compile_warm(comparison: Comparison[RunResult]) -> None:
    if not comparison.session.settings.warm_cache:
        return
    for job in comparison.jobs:
        if job.row.compilation.compile_s:
            job.show("compiling again, on a warm cache")
            job.start(keep_caches=True)
            try:
                job.row.compilation.warm_compile_s = job.ask(Compile(job.artifacts))
            except (Failure, CrosspathError) as error:
                job.row.missing["warm_compile_s"] = str(error)
            job.close()
            job.show(job.row.status, done=True)


def or_missing(job: Job[Any], request: Request[Any], figures: Sequence[str]) -> None:
    try:
        fill(job.row, job.ask(request))
    except Failure as failure:
        job.row.missing |= dict.fromkeys(figures, f"measuring it failed: {failure.reason}")


def compute_speedups(comparison: Comparison[RunResult]) -> None:
    rows = {job.case: job.row for job in comparison.jobs}
    compare_with_eager(list(rows.values()))
    for case, row in rows.items():
        if case.quantize:
            compare_with_unquantized(row, rows[replace(case, quantize=None)])
        if case.transforms.kernel_files:
            own = (
                rows[c] for c in rows if c.path.name == case.path.name and c.repeat == case.repeat
            )
            row.speedups.speedup_by_replacing = speedup_over(row, next(own))
        if case.path.forbids_libraries and row.status in RAN:
            _confirm_no_library(row)
        for figure in _FIGURES:
            if getattr(row, figure) is None:
                row.missing.setdefault(figure, f"the row is {row.status}")


def _confirm_no_library(row: RunResult) -> None:
    left = Counter(
        f"{kernel.name} ({', '.join(filter(None, [kernel.library, *kernel.lines[:1]]))})"
        for kernel in row.listing.kernels or ()
        if kernel.kind == "library" and not kernel.part_of
    )
    row.compilation.took_effect &= bool(row.listing.kernels) and not left
    if not row.listing.kernels:
        note(row, notice("libraries-unknown"))
    elif left:
        named = ", ".join(f"{count} × {kernel}" for kernel, count in left.items())
        note(row, notice("libraries-left", kernels=named))
    else:
        note(row, notice("no-libraries", launches=len(row.listing.kernels)))
