"""Which path to use. `reports/verdict.py` puts the answer into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.commands.shapes.records import ShapesResult
from crosspath.records.measurements import RunResult

# The last three come with a path.
Reason = Literal[
    "overflows",
    "none-qualifies",
    "alone",
    "disturbed",
    "stopped",
    "only",
    "none-faster",
    "fastest",
    "faster",
]


@dataclass(frozen=True)
class Recommendation:
    reason: Reason
    best: RunResult | None = None
    # With `best` among them, the fastest first.
    tied: Sequence[RunResult] = ()
    # These are right and timed, but did not do what their names say.
    without_effect: Sequence[RunResult] = ()


def fail_as_shapes_change(
    rows: Sequence[RunResult], swept: Sequence[ShapesResult]
) -> list[ShapesResult]:
    """Those of `swept` whose paths are right in `rows`, and only there."""
    right = {row.path for row in rows if row.is_correct}
    return [row for row in swept if row.path in right and not row.is_correct]


def recommend(rows: Sequence[RunResult], swept: Sequence[ShapesResult] = ()) -> Recommendation:
    ruled_out = {row.path for row in fail_as_shapes_change(rows, swept)}
    # A quantized row gives other answers, so choosing one is the reader's call.
    candidates = [row for row in rows if not row.quantize and row.path not in ruled_out]
    if any(row.notice("eager-overflows") for row in candidates):
        return Recommendation("overflows")
    right = [row for row in candidates if row.is_correct and row.timing.latency_ms]
    eligible = [row for row in right if row.compilation.took_effect]
    without_effect = [row for row in right if not row.compilation.took_effect]
    if not eligible:
        return Recommendation("none-qualifies", without_effect=without_effect)
    if len(rows) == 1:
        return Recommendation("alone")
    if len(eligible) == 1:
        return Recommendation("only", eligible[0], without_effect=without_effect)
    if not all(map(is_comparable, eligible)):
        return Recommendation("disturbed")
    eager = next((row for row in eligible if row.is_eager), None)
    if eager and any(row.speedups.versus_eager is None for row in eligible if row is not eager):
        return Recommendation("stopped")
    winners = (
        [row for row in eligible if row.speedups.versus_eager == "faster"] if eager else eligible
    )
    if not winners:
        return Recommendation("none-faster", eager, without_effect=without_effect)
    winners.sort(key=lambda row: row.timing.latency_ms.median if row.timing.latency_ms else 0)
    tied = [row for row in winners if not _beats(winners[0], row)]
    best = min(tied, key=lambda row: row.compilation.complexity)
    return Recommendation("faster" if eager else "fastest", best, tied, without_effect)


def _beats(row: RunResult, other: RunResult) -> bool:
    ratio = stats.speedup(
        row.timing.samples_ms, other.timing.samples_ms, bool(row.timing.interleaved)
    )
    return stats.verdict(ratio) == "faster"
