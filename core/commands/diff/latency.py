"""Whether a row's latency changed by more than the machine's own speed did.

Eager is no control for that: whatever slows the whole model down slows eager too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from statistics import geometric_mean, mean, median

from crosspath.analysis import comparability
from crosspath.analysis.comparability import RowInRun, is_comparable
from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.base.text import listing
from crosspath.commands.diff.records import Difference, DiffResult
from crosspath.records.measurements import RunResult
from crosspath.reports.formatting import significant

# Wider than within a run, whose paths take turns on the machine as it is at that moment.
MARGIN, MARGIN_UNCALIBRATED = 1.08, 1.15
# Tight loops feel a busy core the most. A model's drift lies between these powers of theirs.
_FELT = (0.6, 1.0)
# The fixed work can move this far while a model stands still.
_JITTER = 1.18
# About how long a stretch of the machine's time one sample of the fixed work covers.
_MS_A_SAMPLE = 3.0
# Where the drift could hide a slow-down of this size, the result is unclear.
_MUST_SHOW, _MUST_SHOW_IN_TURNS = 1.2, 1.1
# Each kind of fixed work, and the limit that it stands for.
_KINDS = {"python": "launches", "matmul": "compute", "memory": "memory"}


def judge_latency(old: RowInRun, new: RowInRun, result: DiffResult) -> None:
    before, after = old.row, new.row
    result.latencies_ms = (before.latency_ms, after.latency_ms)
    if before.latency_ms and not after.latency_ms and after.status == "ok":
        why = after.missing.get("latency_ms", "no reason was recorded")
        result.changes.append(Difference("untimed", True, f"it has no latency any more: {why}"))
    if not (before.latency_ms and after.latency_ms):
        return
    if unlike := comparability.unlike_for_timing(old, new):
        result.missing["slowdown"] = f"the runs differ in {listing(unlike)}"
        return
    rounds = [entry.run.environment.get("rounds") for entry in (old, new)]
    if rounds[0] and rounds[0] == rounds[1] and before.interleaved and after.interleaved:
        _judge_by_rounds(before, after, result)
        return
    floors = _floor(before), _floor(after)
    fastest = stats.ratio(floors[1], floors[0])
    moved = after.latency_ms.median / before.latency_ms.median
    drift = usual_drift = Interval(1, 1, 1)
    if all(row.calibration_ms.get(name) for row in (before, after) for name in _KINDS):
        drift = result.drift = _drift(old, new, partial(_at_best, call_ms=floors[0].median))
        usual_drift = _drift(old, new, median)
    else:
        result.missing["drift"] = "a run holds no calibration"
    margin = MARGIN if result.drift else MARGIN_UNCALIBRATED
    slowdown = result.slowdown = stats.ratio(fastest, drift)
    usual = stats.ratio(Interval(moved, moved, moved), usual_drift)
    # The fastest calls have to prove a change, and the medians have to allow it.
    slower = slowdown.low > margin and usual.high > margin
    faster = slowdown.high < 1 / margin and usual.low < 1 / margin
    if (slower and _interrupted(after)) or (faster and _interrupted(before)):
        result.unclear = "other work disturbed the slower run"
    elif slower or faster:
        kind = "slower" if slower else "faster"
        allowed = (
            f", on a machine whose own time moved by {drift.median - 1:+z.0%}"
            if result.drift
            else ""
        )
        message = (
            f"{kind} ({slowdown.median - 1:+.0%} in time): its fastest call went from "
            f"{significant(floors[0].median)} to "
            f"{significant(floors[1].median)} ms{allowed}"
        )
        result.changes.append(Difference(kind, slower, message))
    elif max(fastest.median / drift.high, usual.low) > margin:
        result.unclear = "it may be slower, but the machine was too unsteady to tell"
    elif slowdown.high > _MUST_SHOW:
        result.unclear = "the machine's own speed moved so far that a change could be hidden"
    elif not 1 / margin <= moved <= margin:
        result.notes.append(
            f"its median moved by {moved - 1:+z.0%}, which counts as noise: its fastest call "
            f"moved by {fastest.median - 1:+z.0%}"
            + (f", and the machine's own by {drift.median - 1:+z.0%}" if result.drift else "")
        )


def _judge_by_rounds(before: RunResult, after: RunResult, result: DiffResult) -> None:
    """The two took turns on the machine, so its drift is in neither's favour."""
    slowdown = result.slowdown = stats.speedup(
        before.timing.samples_ms, after.timing.samples_ms, paired=True
    )
    said = f"{slowdown.median - 1:+z.0%} in time, between {slowdown.low - 1:+z.0%} and "
    said += f"{slowdown.high - 1:+z.0%}"
    # The ratio is of times, where `verdict` takes one of speeds.
    kind = {"faster": "slower", "slower": "faster"}.get(stats.verdict(slowdown))
    if not (is_comparable(before) and is_comparable(after)):
        result.unclear = "other work disturbed the timing"
    elif kind:
        message = f"{kind}: {said}, over {len(after.timing.samples_ms)} rounds in turn"
        result.changes.append(Difference(kind, kind == "slower", message))
    elif slowdown.high > _MUST_SHOW_IN_TURNS:
        result.unclear = f"its time varied too much to rule a change out: {said}"


def _floor(row: RunResult) -> Interval:
    calls = [call for calls in row.timing.samples_ms for call in calls]
    assert row.timing.latency_ms
    return stats.floor(calls) if calls else row.timing.latency_ms


def _interrupted(row: RunResult) -> bool:
    """Sharing a core or a GPU holds up every long call, and the short fixed work hardly at all."""
    return row.disturbed and (row.device != "cpu" or _floor(row).median > _MS_A_SAMPLE)


def _at_best(times: Sequence[float], call_ms: float) -> float:
    """A short call fits between a neighbour's bursts, and a long one takes in more of them."""
    return mean(sorted(times)[: ceil(call_ms / _MS_A_SAMPLE)])


def _drift(old: RowInRun, new: RowInRun, summary: Callable[[Sequence[float]], float]) -> Interval:
    """The change in the kind of fixed work that bounds the row, with room for doubt."""
    before, after = old.row, new.row
    by_limit = {
        limit: summary(after.calibration_ms[name]) / summary(before.calibration_ms[name])
        for name, limit in _KINDS.items()
    }
    pythons = (entry.run.environment.get("versions", {}).get("python", "") for entry in (old, new))
    if len({version.rpartition(".")[0] for version in pythons}) > 1:
        by_limit["launches"] = by_limit["compute"]  # another interpreter is other work
    if after.device != "cpu":  # the host's speed tells only on launches
        felt = 1 + (by_limit["launches"] - 1) * before.time_by_limit.get("launches", 0)
        by_limit |= {"compute": felt, "memory": felt}
    # No model is all of one kind, and small kernels behave as none of them.
    blend = geometric_mean(by_limit.values())
    guesses = [by_limit[before.bound_by], blend] if before.bound_by else [blend, *by_limit.values()]
    bounds = [guess**power for guess in guesses for power in _FELT]
    low, high = min(bounds), max(bounds)
    # A small drift may be none at all, so it can excuse a change and never make one.
    low = low if low > _JITTER else min(low, 1)
    high = high if high < 1 / _JITTER else max(high, 1)
    return Interval(guesses[0] ** mean(_FELT), low, high)
