"""From the events of a program's processes to a row for each."""

import os
from collections.abc import Iterable, Sequence

from crosspath.base.notices import notice
from crosspath.commands.watch.records import Event, Process, WatchResult
from crosspath.engine.jobs import note
from crosspath.records.breaks import costliest_first

_SWITCHES = ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE")


def make_rows(name: str, logs: Iterable[Sequence[Event]], cost: bool) -> list[WatchResult]:
    """A launcher or a data loader has nothing to say, and gets no row. A rank always has one."""
    started = sorted(
        ((log[0].process, log) for log in logs if log and log[0].process),
        key=lambda pair: pair[0].started,
    )
    every = [_row(name, process, log, cost) for process, log in started]
    rows = [
        row
        for row in every
        if row.timeline or row.captured or row.uncompiled_calls or row.status != "ok"
    ]
    for row in every:
        if row.rank is not None and all(row.rank != other.rank for other in rows):
            rows.append(row)
    rows = rows or every[:1] or [_row(name, None, [], cost)]
    if not started:
        note(rows[0], notice("no-python"))
    elif not any(process.has_torch for process, _ in started):
        note(rows[0], notice("no-torch", python=started[0][0].python))
    elif not any(row.timeline for row in rows):
        for switch in (switch for switch in _SWITCHES if os.environ.get(switch) == "1"):
            note(rows[0], notice("compile-disabled", variable=switch))
    return sorted(rows, key=lambda row: row.rank or 0)


def _row(name: str, process: Process | None, log: Sequence[Event], cost: bool) -> WatchResult:
    device = next((event.device for event in log if event.device), "cpu")
    row = WatchResult(model=name, path="torch.compile", compiler="dynamo", device=device, dtype="")
    row.status, row.reason, row.mode, row.passed = "ok", None, "program", True
    if process:
        row.pid, row.rank = process.pid, process.rank
    row.rank = next((event.rank for event in reversed(log) if event.rank is not None), row.rank)
    breaks = {(b.file, b.line): b for event in log if (b := event.graph_break)}
    row.trace.breaks = costliest_first(breaks.values())
    row.timeline = list({c.start_s: c for event in log if (c := event.compile)}.values())
    row.captured = list({m.folder: m for event in log if (m := event.captured)}.values())
    row.trace.recompiles = [event.recompile for event in log if event.recompile]
    row.skipped = list(dict.fromkeys(event.skipped for event in log if event.skipped))
    latest = {(u.module, u.training, u.site): u for event in log if (u := event.uncompiled)}
    row.uncompiled_modules = list(latest.values())
    row.uncompiled_calls = sum(each.calls for each in row.uncompiled_modules)
    row.cudagraph_skips = [event.cudagraph_skip for event in log if event.cudagraph_skip]
    row.counts.guards = [again.guard for again in row.trace.recompiles]
    row.trace.at_recompile_limit = sorted(
        {again.function for again in row.trace.recompiles if again.hit_limit}
    )
    row.trace.graphs = row.counts.compiles = sum(stall.made_graph for stall in row.timeline)
    row.compile_s = sum(stall.seconds or 0.0 for stall in row.timeline)
    row.cache_hits = sum(stall.cache_hits for stall in row.timeline)
    row.cache_misses = sum(stall.cache_misses for stall in row.timeline)
    row.missing = dict.fromkeys(("ops", "uncompiled_share"), "`breaks` counts a model's ops")
    if any(found.time_ms is None for found in row.trace.breaks):
        row.missing["time_ms"] = (
            "no call that reached it was sampled: each was a first call, or compiled"
            if cost
            else "costs are measured with --cost"
        )
    if failure := next((event.failure for event in log if event.failure), None):
        mark_incomplete(row, failure)
    return row


def mark_incomplete(row: WatchResult, why: str) -> None:
    row.status, row.reason, row.passed = "failed", f"it could not be watched: {why}", False
    if not row.timeline:
        row.trace.breaks = row.trace.graphs = row.counts.compiles = None
