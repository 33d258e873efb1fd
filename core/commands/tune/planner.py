"""A candidate is a path with some changes. This says which to try next, and makes their cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crosspath.base.stats import MARGIN
from crosspath.commands.tune.ranking import Ranking, is_eligible
from crosspath.commands.tune.records import TuneResult
from crosspath.engine.knobs import Knob, SearchContext, knobs_for, with_knobs
from crosspath.engine.replacing import REPLACED
from crosspath.records.artifacts import Traffic
from crosspath.records.case import JOINED, Case
from crosspath.records.kernels import Limit
from crosspath.records.path_info import PathInfo

# Where the time goes until the default's profile says otherwise, on a GPU and on the CPU.
_USUAL_SHARES: dict[bool, dict[Limit, float]] = {
    True: {"launches": 0.4, "compute": 0.35, "memory": 0.25},
    False: {"launches": 0.2, "compute": 0.5, "memory": 0.3},
}
# On CUDA these seldom lose, so they start with the default instead of waiting for its profile.
_OPENING = (("captured",), ("cudagraphs",), ("captured", "freezing"), ("captured", "channels-last"))
# With more shapes, what is made for each one costs more than a timing of some of them shows.
_MOST_SHAPES = 32
# On an H100, a deep decoder's CUDA graph took as long to record as this many of its calls gained.
_CALLS_TO_PAY = 30
# What is left of a candidate's cost when it finds its graph compiled.
_REUSING = 0.4


@dataclass(frozen=True)
class Candidate:
    path: PathInfo
    changes: tuple[Knob, ...] = ()

    @property
    def names(self) -> list[str]:
        return [change.name for change in self.changes]

    @property
    def label(self) -> str:
        return "+".join([self.path.name, *self.names])

    @property
    def graph(self) -> "Candidate":
        """Candidates with the same graph share the file that it is compiled to."""
        same = (knob for knob in self.changes if knob.effort or knob.recompiles)
        return Candidate(self.path, tuple(same))

    @property
    def autotunes(self) -> bool:
        return self.path.autotunes or any(change.autotunes for change in self.changes)

    def case(self, default: Case, allowed_error: float | None, artifact_dir: Path) -> Case:
        is_lossy = any(change.is_lossy for change in self.changes)
        tolerance = allowed_error if is_lossy else default.tolerance
        case = replace(default, path=self.path, tolerance=tolerance, artifact_dir=artifact_dir)
        return with_knobs(case, self.changes)


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    # Both are estimates, which only decide the order: the share of the best time so far that it
    # may save, and the seconds that trying it takes.
    gain: float
    cost_s: float


def has_many_shapes(traffic: Traffic, in_program: bool) -> bool:
    # A sweep's calls stand for many, but a program's are all there are, as on a growing cache.
    # The shapes that were not captured are first met on its clock.
    needed = max(2 * traffic.shapes, _CALLS_TO_PAY * (traffic.shapes - len(traffic.mix)))
    seldom_repeat = in_program and bool(traffic.mix) and needed > traffic.calls
    return traffic.shapes > _MOST_SHAPES or seldom_repeat


class Planner:
    def __init__(
        self, paths: Sequence[PathInfo], at: SearchContext[TuneResult], ranking: Ranking
    ) -> None:
        """`paths` are those to search, which the default and eager need not be among."""
        self._paths, self._at, self._ranking = paths, at, ranking

    def candidate(self, path: PathInfo, names: Sequence[str]) -> Candidate | None:
        """None if one of the changes does not apply."""
        known = knobs_for(path, self._at)
        changes = tuple(change for name, change in known.items() if name in names)
        groups = {change.group for change in changes}
        # Each region's CUDA graph would overwrite the outputs of the one before.
        clashes = "regions" in groups and "cudagraphs" in names
        # Edited kernels fit one graph, and quantizing needs each layer's own weight.
        clashes |= REPLACED in names and any(c.group != "graphs" for c in changes[1:])
        clashes |= JOINED in names and any(c.bits or c.after for c in changes)
        if self._at.case.many_shapes and any(c.per_shape for c in changes):
            clashes |= not any("buckets" in change.transforms for change in changes)
        return None if len(changes) < len(names) or clashes else Candidate(path, changes)

    def opening(self) -> list[Candidate]:
        """Each path as it comes, those that ship first; then the changes that need no profile."""
        default = self._at.case.path
        paths = sorted(self._paths, key=lambda path: not self.ships(path))
        most_buckets = [f"buckets={count}" for count in self._at.traits.traffic.buckets][-1:]
        early = (
            self.candidate(default, names) or self.candidate(default, [*names, *most_buckets])
            for names in _OPENING
            if default in paths
        )
        edited = (self.candidate(path, [REPLACED]) for path in paths)
        return [*map(Candidate, paths), *filter(None, (*edited, *early))]

    def ships(self, path: PathInfo) -> bool:
        return self._at.ships(path)

    def proposals(self, rows: Mapping[Candidate, TuneResult]) -> list[Proposal]:
        """The paths that have had no turn, and then the most gain for each second first."""
        default = self._at.default()
        best_ms = min((self._ranking.ms(r) for r in rows.values() if is_eligible(r)), default=None)
        found = [
            Proposal(c, 1.0, default.standing.cost_s or 0) for c in self.opening() if not c.changes
        ]
        for path in self._paths:
            own = {c: row for c, row in rows.items() if c.path == path}
            found += self._from_leader(own, best_ms) if own else ()
        # If one quantization is too far off, so are the others that keep no more bits.
        too_far = (c for c, row in rows.items() if row.status == "imprecise")
        too_few = max((each.bits or 0 for c in too_far for each in c.changes), default=0)
        too_coarse = {name for c, row in rows.items() if _is_off(row) for name in c.names}
        new = [
            proposal
            for proposal in found
            if proposal.candidate not in rows
            if all(each.after in too_coarse for each in proposal.candidate.changes if each.after)
            if all(each.bits is None or each.bits > too_few for each in proposal.candidate.changes)
        ]
        changed = (proposal for proposal in new if proposal.candidate.changes)
        return [
            *(proposal for proposal in new if not proposal.candidate.changes),
            *sorted(changed, key=lambda proposal: -proposal.gain / max(proposal.cost_s, 1)),
        ]

    def _from_leader(
        self, rows: Mapping[Candidate, TuneResult], best_ms: float | None
    ) -> Iterator[Proposal]:
        """One change more, on the best that this path has done so far."""
        leader = self._ranking.pick(list(rows.values()))
        base = next((c for c, row in rows.items() if row is leader), next(iter(rows)))
        for change in knobs_for(base.path, self._at).values():
            kept = [c.name for c in base.changes if not (c.group and c.group == change.group)]
            candidate = self.candidate(base.path, [*kept, change.name])
            if change in base.changes or not candidate or self._has_lost(change, base, rows):
                continue
            cost_s = (rows[base].standing.cost_s or 0) * (change.effort or _REUSING)
            if change.keeps is not None:
                if _may_make_it_fit(change, rows):
                    yield Proposal(candidate, 1.0, cost_s)
            elif leader and best_ms:
                hoped_ms = self._hoped_ms(self._ranking.ms(leader), change)
                if hoped_ms * MARGIN < best_ms:
                    yield Proposal(candidate, 1 - hoped_ms / best_ms, cost_s)
                elif change.group == "regions":  # it is there for its shorter compile
                    yield Proposal(candidate, 0.0, cost_s)
            elif change.group == "regions" or change.name == "fewer-breaks":
                yield Proposal(candidate, 1.0, cost_s)  # the path has not worked without them
            elif change.is_lossy and rows[base].standing.fits is False:
                yield Proposal(candidate, 0.5, cost_s)

    def _has_lost(
        self, change: Knob, base: Candidate, rows: Mapping[Candidate, TuneResult]
    ) -> bool:
        """It gained nothing where it was tried. Launches hide gains, so graphs count apart."""

        def replays(candidate: Candidate) -> bool:
            return any(each.group == "graphs" and each != change for each in candidate.changes)

        alone = rows.get(Candidate(base.path, (change,)))
        if alone and alone.status == "unsupported":
            return True
        tried = [c for c in rows if change in c.changes and replays(c) == replays(base)]
        for candidate in tried:
            without = rows.get(
                Candidate(base.path, tuple(c for c in candidate.changes if c != change))
            )
            if is_eligible(row := rows[candidate]) and not (without and is_eligible(without)):
                return False
            if is_eligible(row) and without and self._ranking.beats(row, without):
                return False
        return bool(tried)

    def _hoped_ms(self, ms: float, change: Knob) -> float:
        default = self._at.default()
        profiled = default.bottleneck.time_by_limit
        shares = profiled or _USUAL_SHARES[self._at.case.on_gpu]
        default_ms = self._ranking.ms(default) if profiled and default.timing.latency_ms else ms
        # Paths differ most in their overhead, so the kernels are taken to be the default's.
        in_kernels = 1 - shares["launches"]
        kernel_ms = min(ms, default_ms * in_kernels) if self._at.case.on_gpu else ms * in_kernels
        spent = {
            limit: kernel_ms * share / max(in_kernels, 1e-9) for limit, share in shares.items()
        }
        spent["launches"] = ms - kernel_ms
        return ms - sum(spent[limit] * share for limit, share in change.saves.items())


def _is_off(row: TuneResult) -> bool:
    return bool({row.status, *(trial.status for trial in row.trials)} & {"wrong", "imprecise"})


def _may_make_it_fit(change: Knob, rows: Mapping[Candidate, TuneResult]) -> bool:
    """Once a change of its kind fits, one that keeps less would only be slower."""
    plain = next((row for candidate, row in rows.items() if not candidate.changes), None)
    enough = [
        each.keeps or 0
        for candidate, row in rows.items()
        for each in candidate.changes
        if each.keeps is not None and is_eligible(row)
        if each.options.keys() == change.options.keys()
    ]
    return (
        plain is not None
        and plain.standing.fits is False
        and (change.keeps or 0) > max(enough, default=-1)
    )
