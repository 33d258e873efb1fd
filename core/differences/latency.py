"""Whether a row's latency changed by more than the machine's own speed did.

Eager is no control for that: whatever slows the whole model down slows eager too.
"""

from statistics import mean, median

from crosspath.measure import stats
from crosspath.records import Difference, DiffResult, Interval, RunResult
from crosspath.reports import likeness
from crosspath.reports.figures import listing, significant
from crosspath.reports.likeness import Entry

# Wider than within a run, whose paths take turns on the machine as it is at that moment.
MARGIN, MARGIN_UNCALIBRATED = 1.08, 1.15
# Tight loops feel a busy core the most. A model's drift lies between these powers of theirs.
_FELT = (0.7, 1.0)
_TOO_COARSE = 1.2
_STANDS_FOR = {"launches": "python", "compute": "matmul", "memory": "memory"}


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
    if why_not := _why_uncalibrated(old, new):
        drift, margin = Interval(1, 1, 1), MARGIN_UNCALIBRATED
        result.missing["drift"] = why_not
    else:
        drift = result.drift = _drift(before, after)
        margin = MARGIN
    result.slowdown = stats.ratio(raw, drift)
    slower = raw.median / drift.high > margin and raw.low > drift.median
    faster = raw.median / drift.low < 1 / margin and raw.high < drift.median
    if slower or faster:
        kind = "slower" if slower else "faster"
        factor = max(result.slowdown.median, 1 / result.slowdown.median)
        allowed = f", on a machine that took {drift.median:.2f}× as long" if result.drift else ""
        message = (
            f"{factor:.2f}× {kind}: from {significant(quiet_before.median)} to "
            f"{significant(quiet_after.median)} ms in its quietest rounds{allowed}"
        )
        result.changes.append(Difference(kind, slower, message))
    elif (finest := margin * drift.high / drift.low) > _TOO_COARSE:
        result.warnings.append(
            f"the machine's own speed moved ({drift.median:.2f}× the time), so a slow-down "
            f"of under {finest - 1:.0%} could be hidden; run again when it is quiet"
        )
    elif not 1 / margin <= (moved := after.latency_ms.median / before.latency_ms.median) <= margin:
        result.notes.append(
            f"its median moved by {moved - 1:+z.0%}, which counts as noise: its quietest rounds "
            f"moved by {raw.median - 1:+z.0%}"
            + (f", and the machine's own by {drift.median - 1:+z.0%}" if result.drift else "")
        )


def _quiet(row: RunResult) -> Interval:
    rounds = [median(calls) for calls in row.samples_ms if calls]
    assert row.latency_ms
    return stats.quietest(rounds) if rounds else row.latency_ms


def _why_uncalibrated(old: Entry, new: Entry) -> str | None:
    for entry in (old, new):
        if not all(entry.row.calibration_ms.get(name) for name in _STANDS_FOR.values()):
            return "a run holds no calibration"
    for package in ("python", "numpy"):
        releases = (e.run.environment.get("versions", {}).get(package, "") for e in (old, new))
        if len({tuple(release.split(".")[:2]) for release in releases}) > 1:
            return f"the calibration ran on different releases of {package}"
    return None


def _drift(before: RunResult, after: RunResult) -> Interval:
    """The change in the kind of fixed work that bounds the row, with room for doubt."""
    by_limit = {
        limit: stats.quietest(after.calibration_ms[name]).median
        / stats.quietest(before.calibration_ms[name]).median
        for limit, name in _STANDS_FOR.items()
    }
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
