"""Every difference between a row and its earlier self."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from crosspath.analysis.break_diff import diff_breaks, excuses_more_compiles, one_a_statement
from crosspath.analysis.comparability import RowInRun
from crosspath.base.text import plural
from crosspath.commands.diff.kernels import kernel_changes
from crosspath.commands.diff.latency import judge_latency
from crosspath.commands.diff.records import Difference, DiffResult
from crosspath.commands.portability.records import PortabilityResult
from crosspath.commands.shapes.records import ShapesResult
from crosspath.commands.watch.records import CompileEvent, WatchResult
from crosspath.records.breaks import GraphBreak
from crosspath.records.checks import RAN
from crosspath.records.measurements import RunResult
from crosspath.records.row import Result
from crosspath.reports.formatting import COSTS, break_in_words, problem, trial_problem
from crosspath.reports.pages.startup import seconds_by_phase

# The other statuses are all as bad as each other.
_RANK = {"ok": 2, "unverified": 1, "imprecise": 1}
# A phase of compiling is named if it doubled or halved, and by this much.
_NOTABLE_S = 1.0
_NOT_KEY = ("notices", "notes", "warnings", "missing", "traceback")


def compare_rows(old: RowInRun | None, new: RowInRun | None) -> DiffResult:
    entry = new or old
    assert entry
    before, after = (side.row if side else None for side in (old, new))
    result = DiffResult(
        **{f.name: getattr(entry.row, f.name) for f in fields(Result) if f.name not in _NOT_KEY},
        command=entry.run.command,
        statuses=(before and before.status, after and after.status),
        latencies_ms=(getattr(before, "latency_ms", None), getattr(after, "latency_ms", None)),
        kernel_counts=(_count(before, "kernels"), _count(after, "kernels")),
        break_counts=(_count(before, "breaks"), _count(after, "breaks")),
        compile_counts=(_count(before, "compiles"), _count(after, "compiles")),
    )
    if not (old and new):
        kind, which = ("row-appeared", "second") if new else ("row-vanished", "first")
        result.changes.append(Difference(kind, False, f"only the {which} run has this row"))
        return result
    result.changes += _status_changes(old.row, new.row)
    result.changes += _trial_changes(old.row, new.row)
    if isinstance(new.row, RunResult):
        judge_latency(old, new, result)
    result.changes += _tracing_changes(old.row, new.row, result)
    if None not in result.kernel_counts:
        result.changes += kernel_changes(old.row, new.row)
    elif isinstance(new.row, ShapesResult):
        result.changes += _step_changes(old.row, new.row)
    elif isinstance(new.row, WatchResult):
        result.changes += _startup_changes(old.row, new.row)
    elif isinstance(new.row, PortabilityResult):
        result.changes += _portability_changes(old.row, new.row)
    for name, counts in (("kernels", result.kernel_counts), ("breaks", result.break_counts)):
        if counts.count(None) == 1 and result.statuses == ("ok", "ok"):
            result.warnings.append(f"its {name} were not compared, because one run lacks them")
    result.passed = not any(change.regression for change in result.changes)
    return result


def _count(row: Result | None, figure: str) -> int | None:
    value = getattr(row, figure, None)
    return len(value) if isinstance(value, list) else value


def _status_changes(before: Any, after: Any, subject: str = "it") -> Iterator[Difference]:
    """For rows, and for the steps of a sweep."""
    if before.status != after.status:
        worse = _RANK.get(after.status, 0) < _RANK.get(before.status, 0)
        worse |= after.status == "wrong" and before.status != "not_run"
        now = "ok" if after.status == "ok" else f"{after.status}: {after.reason}"
        if after.status != "ok" and isinstance(after, Result):
            now = problem(after)
        yield Difference("status", worse, f"{subject} was {before.status}, and is now {now}")
    elif getattr(before, "took_effect", False) and not after.took_effect:
        yield Difference("status", True, f"{subject} no longer takes full effect")


def _trial_changes(before: Any, after: Any, subject: str = "it") -> Iterator[Difference]:
    if before.status not in RAN or after.status not in RAN:
        return
    earlier = {trial.name: trial for trial in getattr(before, "trials", ())}
    for trial in getattr(after, "trials", ()):
        old = earlier.get(trial.name)
        was = old.status if old else "not tried"
        if was == trial.status or not (trial.is_finding or (old and old.is_finding)):
            continue
        is_new = not (old and old.is_finding) or trial.status == "wrong"
        worse = trial.is_finding and is_new and before.status != "wrong"
        now = f"{trial.status}: {trial.reason}" if trial.is_finding else trial.status
        message = f"on the trial with {trial.name}, {subject} was {was}, and is now {now}"
        yield Difference("trial", worse, message)
    if before.passes_trials and not (after.passes_trials or after.findings):
        yield Difference("trial", True, f"{subject} was {trial_problem(after)}")


def _tracing_changes(before: Any, after: Any, result: DiffResult) -> Iterator[Difference]:
    if None not in result.break_counts:
        yield from _break_changes(before.breaks, after.breaks)
    was, now = result.compile_counts
    if was is not None and now is not None and was != now:
        excused = excuses_more_compiles(
            *(getattr(row, "breaks", None) or () for row in (before, after))
        )
        message = f"{plural(now, 'compile')}, {'up' if now > was else 'down'} from {was}"
        yield Difference("compiles", now > was and not excused, message)
    for function in getattr(after, "at_recompile_limit", ()):
        if function not in before.at_recompile_limit:
            yield Difference("compiles", True, f"{function} now hits the recompile limit")
    if getattr(before, "exports", None) and getattr(after, "exports", None) is False:
        yield Difference("status", True, f"it no longer exports: {after.export_failure}")


def _break_changes(
    before: Sequence[GraphBreak], after: Sequence[GraphBreak]
) -> Iterator[Difference]:
    # No file or line, which differ between checkouts.
    diff = diff_breaks(one_a_statement(before), after, lambda b: (b.function, b.statement))
    for found in diff.new:
        message = f"new graph break {break_in_words(found)}"
        yield Difference("new-break", True, message, found.file, found.line)
    for found in diff.costlier:
        cost = COSTS[found.cost].format(found.costs_function)
        message = f"{cost}, because of the break {break_in_words(found)}"
        yield Difference("uncompiled", True, message, found.file, found.line)
    for gone in diff.fixed:
        message = f"fixed: the graph break {break_in_words(gone)}"
        yield Difference("fixed-break", False, message, gone.file)


def _step_changes(before: ShapesResult, after: ShapesResult) -> Iterator[Difference]:
    if before.sweep.compiles is None or after.sweep.compiles is None:
        return
    for old, new in zip(before.sweep.steps, after.sweep.steps, strict=False):
        if old.label != new.label:
            continue
        yield from _status_changes(old, new, f"the call {new.label}")
        if new.compiled and not old.compiled:
            why = f": {new.guard}" if new.guard else ""
            yield Difference("recompile", False, f"the call {new.label} now compiles{why}")
        if new.fell_back and not old.fell_back:
            yield Difference("uncompiled", True, f"the call {new.label} now runs uncompiled")


def _startup_changes(before: WatchResult, after: WatchResult) -> Iterator[Difference]:
    """A miss can be the machine's doing, and a time its load's. Only a bypass is the code's."""
    earlier = _by_graph(before)
    for graph, new in _by_graph(after).items():
        if (old := earlier.get(graph)) and old.cache != new.cache:
            name = new.function if new.phase == "frame" else f"{new.function}'s {new.phase}"
            why = f": {new.cache_reason}" if new.cache_reason else ""
            message = f"{name} was a cache {old.cache}, and is now a {new.cache}{why}"
            yield Difference("cache", new.cache == "bypass", message)
    was, now = (seconds_by_phase(row.timeline) for row in (before, after))
    for phase in was | now:
        old_s, new_s = was.get(phase, 0.0), now.get(phase, 0.0)
        if was and now and abs(new_s - old_s) > max(_NOTABLE_S, min(old_s, new_s)):
            yield Difference(
                "startup", False, f"{new_s:.1f} s in {phase}, where it was {old_s:.1f} s"
            )
    if before.uncompiled_calls == 0 and after.uncompiled_calls:
        message = f"{plural(after.uncompiled_calls, 'call')} now went round the compiled model"
        yield Difference("uncompiled", True, message)


def _by_graph(row: WatchResult) -> dict[tuple[str, str, int], CompileEvent]:
    seen, graphs = Counter[tuple[str, str]](), {}
    for stall in (stall for stall in row.timeline if stall.cache):
        seen[stall.function, stall.phase] += 1
        graphs[stall.function, stall.phase, seen[stall.function, stall.phase]] = stall
    return graphs


def _portability_changes(
    before: PortabilityResult, after: PortabilityResult
) -> Iterator[Difference]:
    earlier = {(row.path, row.device): row for row in before.rows}
    for row in after.rows:
        if old := earlier.get((row.path, row.device)):
            yield from _status_changes(old, row, f"{row.path} on {row.device}")
            yield from _trial_changes(old, row, f"{row.path} on {row.device}")
