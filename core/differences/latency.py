"""Whether a row's latency changed by more than the machine's own speed did.

Eager is no control for that: whatever slows the whole model down slows eager too.
"""

from collections.abc import Callable, Sequence
from statistics import mean, median

from crosspath.measure import stats
from crosspath.records import Difference, DiffResult, Interval, RunResult
from crosspath.reports import likeness
from crosspath.reports.figures import listing, significant
from crosspath.reports.likeness import Entry

# Wider than within a run, whose paths take turns on the machine as it is at that moment.
MARGIN, MARGIN_UNCALIBRATED = 1.08, 1.15
# Tight loops feel a busy core the most. A model's drift lies between these powers of theirs.
_FELT = (0.6, 1.0)
# The fixed work can move this far while a model stands still.
_JITTER = 1.18
# Where the drift could hide a slow-down of this size, the result is unclear.
_MUST_SHOW = 1.2
# Each kind of fixed work, and the limit that it stands for.
_KINDS = {"python": "launches", "matmul": "compute", "memory": "memory"}


def judge_latency(old: Entry, new: Entry, result: DiffResult) -> None:
    before, after = old.row, new.row
    result.latencies_ms = (before.latency_ms, after.latency_ms)
    if before.latency_ms and not after.latency_ms and after.status == "ok":
        why = after.missing.get("latency_ms", "no reason was recorded")
        result.changes.append(Difference("untimed", True, f"it has no latency any more: {why}"))
    if not (before.latency_ms and after.latency_ms):
        return
    if unlike := likeness.unlike_for_timing(old, new):
        result.missing["slowdown"] = f"the runs differ in {listing(unlike)}"
        return
    quiet_before, quiet_after = _quiet(before), _quiet(after)
    raw = stats.ratio(quiet_after, quiet_before)
    moved = after.latency_ms.median / before.latency_ms.median
    drift = usual_drift = Interval(1, 1, 1)
    if all(row.calibration_ms.get(name) for row in (before, after) for name in _KINDS):
        drift = result.drift = _drift(old, new, lambda times: stats.quietest(times).median)
        usual_drift = _drift(old, new, median)
    else:
        result.missing["drift"] = "a run holds no calibration"
    margin = MARGIN if result.drift else MARGIN_UNCALIBRATED
    result.slowdown = stats.ratio(raw, drift)
    # Load that comes and goes can mislead either view, but seldom both in the same direction.
    views = ((raw.median, _or_none(drift)), (moved, _or_none(usual_drift)))
    slower = all(ratio / own.high > margin for ratio, own in views) and raw.low > drift.low
    faster = all(ratio / own.low < 1 / margin for ratio, own in views) and raw.high < drift.high
    if slower or faster:
        kind = "slower" if slower else "faster"
        factor = max(result.slowdown.median, 1 / result.slowdown.median)
        allowed = f", on a machine that took {drift.median:.2f}× as long" if result.drift else ""
        message = (
            f"{factor:.2f}× {kind}: from {significant(quiet_before.median)} to "
            f"{significant(quiet_after.median)} ms in its quietest rounds{allowed}"
        )
        result.changes.append(Difference(kind, slower, message))
    elif any(ratio / own.high > margin for ratio, own in views):
        result.unclear = "it may be slower, but the machine was too unsteady to tell"
    elif max(own.high / own.low for _, own in views) > _MUST_SHOW / MARGIN:
        result.unclear = "the machine's own speed moved so far that a change could be hidden"
    elif not 1 / margin <= moved <= margin:
        result.notes.append(
            f"its median moved by {moved - 1:+z.0%}, which counts as noise: its quietest rounds "
            f"moved by {raw.median - 1:+z.0%}"
            + (f", and the machine's own by {drift.median - 1:+z.0%}" if result.drift else "")
        )


def _or_none(drift: Interval) -> Interval:
    """A small drift may be none at all, so it can excuse a change and never make one."""
    low = min(drift.low, 1) if drift.low < _JITTER else drift.low
    high = max(drift.high, 1) if drift.high > 1 / _JITTER else drift.high
    return Interval(drift.median, low, high)


def _quiet(row: RunResult) -> Interval:
    rounds = [median(calls) for calls in row.samples_ms if calls]
    assert row.latency_ms
    return stats.quietest(rounds) if rounds else row.latency_ms


def _drift(old: Entry, new: Entry, summary: Callable[[Sequence[float]], float]) -> Interval:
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
    middle = median(by_limit.values())
    if before.bound_by == "compute":
        guesses = [by_limit["compute"]]
    elif before.bound_by:  # small kernels, or ones whose data is in a cache, behave as neither
        guesses = [by_limit[before.bound_by], middle]
    else:
        guesses = [middle, *by_limit.values()]
    bounds = [guess**power for guess in guesses for power in _FELT]
    return Interval(guesses[0] ** mean(_FELT), min(bounds), max(bounds))
