"""Which candidate wins. It reads rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.commands.tune.records import TuneResult

GOALS = ("latency", "throughput", "startup")


def is_eligible(row: TuneResult) -> bool:
    return (
        row.is_correct
        and row.compilation.took_effect
        and row.timing.latency_ms is not None
        and row.standing.fits is not False
        and "exported" not in row.missing
        and not row.placement.taken_back
    )


@dataclass(frozen=True)
class Ranking:
    goal: str = "latency"

    def figure(self, row: TuneResult) -> Interval:
        """Without a back-to-back time, a row is taken to gain nothing from not waiting."""
        assert row.timing.latency_ms
        return (
            row.timing.back_to_back_ms if self.goal == "throughput" else None
        ) or row.timing.latency_ms

    def ms(self, row: TuneResult) -> float:
        return self.figure(row).median

    def speedup(self, row: TuneResult, other: TuneResult) -> Interval:
        if (
            self.figure(row) is row.timing.latency_ms
            and self.figure(other) is other.timing.latency_ms
        ):
            paired = row.standing.timed_in == other.standing.timed_in
            return stats.speedup(row.timing.samples_ms, other.timing.samples_ms, paired)
        return stats.ratio(self.figure(other), self.figure(row))

    def beats(self, row: TuneResult, other: TuneResult) -> bool:
        """Two processes can differ by luck, so a win in fresh ones has to repeat the search's."""
        ours, theirs = row.standing.search_ms, other.standing.search_ms
        if ours and theirs and theirs.median <= stats.MARGIN * ours.median:
            return False
        return stats.verdict(self.speedup(row, other)) == "faster"

    def pick(self, rows: Sequence[TuneResult]) -> TuneResult | None:
        """The simplest that the fastest does not beat."""
        tied = self._tied(self._contenders(rows))
        return min(tied, key=lambda row: (row.compilation.complexity, self.ms(row)), default=None)

    def rivals(self, chosen: TuneResult, rows: Sequence[TuneResult]) -> dict[str, str]:
        """Why each of the other eligible rows lost: "tied", "slower" or "no_gain"."""
        contenders = self._contenders(rows)
        outcomes = {row.path: "no_gain" for row in rows if is_eligible(row)}
        outcomes |= {row.path: "slower" for row in contenders}
        outcomes |= {row.path: "tied" for row in self._tied(contenders)}
        return {path: outcome for path, outcome in outcomes.items() if path != chosen.path}

    def _contenders(self, rows: Sequence[TuneResult]) -> list[TuneResult]:
        """To be less simple than the default, a row has to beat it."""
        eligible = [row for row in rows if is_eligible(row)]
        default = next((row for row in eligible if row.candidate.is_default), None)
        if default is None:
            return eligible
        return [
            row
            for row in eligible
            if row is default
            or row.compilation.complexity < default.compilation.complexity
            or self.beats(row, default)
        ]

    def _tied(self, rows: Sequence[TuneResult]) -> list[TuneResult]:
        ranked = sorted(rows, key=self.ms)
        return [row for row in ranked if row is ranked[0] or not self.beats(ranked[0], row)]

    def leaders(self, rows: Sequence[TuneResult]) -> list[TuneResult]:
        """The pick, and the fastest of the others."""
        first = self.pick(rows)
        others = sorted((row for row in rows if is_eligible(row) and row is not first), key=self.ms)
        return [first, *others[:1]] if first else []
