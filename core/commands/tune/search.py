"""The search: waves of candidates compile side by side, and are then timed against the leaders."""

from collections.abc import Sequence
from functools import partial

from crosspath.analysis.comparability import is_comparable
from crosspath.commands.tune.budget import Budget, stopped_when
from crosspath.commands.tune.planner import Candidate, Planner
from crosspath.commands.tune.pool import CandidatePool, TuneJob
from crosspath.commands.tune.ranking import Ranking, is_eligible
from crosspath.commands.tune.records import TuneResult
from crosspath.engine import memory_budget
from crosspath.engine.jobs import compile_parallel, fill
from crosspath.engine.replacing import REPLACED
from crosspath.records.row import PassResult, status_of
from crosspath.reports.pages.tune import standing
from crosspath.runtime.protocol import Failure

# A wave is at least this large, so that a core seldom waits for another's compile.
_SMALLEST_WAVE, _LARGEST_WAVE = 3, 9
# They are timed again with each wave.
_LEADERS = 2
_TIMING_S = 0.4
# A disturbed wave is timed again only while the search has this much left.
_SPARE_S = 30.0
_OUT_OF_BUDGET = "the budget ended while it compiled"


class Search:
    def __init__(
        self,
        pool: CandidatePool,
        planner: Planner,
        ranking: Ranking,
        budget: Budget,
        baselines: Sequence[Candidate],
    ) -> None:
        """`baselines` are the default and eager, which the budget never stops."""
        self._pool, self._planner, self._ranking, self._budget = pool, planner, ranking, budget
        self._baselines, self._session = baselines, pool.session
        self._size = min(max(self._session.settings.jobs, _SMALLEST_WAVE), _LARGEST_WAVE)
        self._memory = memory_budget.host_budget(self._session.settings)
        self._waiting = 0
        # Nor does it stop edited kernels, the first path that can ship, or a program's first.
        self._others = [c for c in planner.opening() if c not in baselines]
        firsts = [c for c in self._others if pool.in_program or planner.ships(c.path)]
        edited = [c for c in self._others if REPLACED in c.names]
        self._needed = [*firsts[:1], *baselines, *edited]

    def run(self) -> list[str]:
        """Returns the candidates that were left untried, the most promising first."""
        pool = self._pool
        opening = dict.fromkeys([*self._needed, *self._others])
        wave = [c for c in opening if c not in pool.jobs and not c.autotunes]
        wave = wave[: max(self._size, len(self._needed))]
        wave = wave if any(c in self._needed for c in wave) else self._next_wave()
        while wave:
            self._take_through(wave)
            mark_chosen(pool, self._ranking, self._ranking.pick(list(pool.rows.values())))
            self._session.save()
            self._session.progress.clear()
            self._session.progress.say(standing(self._session.run.results))
            wave = self._next_wave()
        left = self._planner.proposals(pool.rows)
        return list(dict.fromkeys(proposal.candidate.label for proposal in left))

    def _left_s(self) -> float:
        return self._budget.for_search(
            self._session.run.results, self._waiting, self._pool.timing_s
        )

    def _next_wave(self) -> list[Candidate]:
        self._waiting = self._size + _LEADERS
        left_s, wave, spent_s = self._left_s(), list[Candidate](), 0.0
        for proposal in self._planner.proposals(self._pool.rows):
            candidate = proposal.candidate
            # A path's first turn is not left out on an estimate. The budget can still stop it.
            cost_s = proposal.cost_s if candidate.changes else 0.0
            fits = cost_s < left_s and spent_s + cost_s < left_s * self._budget.at_once
            if not fits or (wave and candidate.autotunes):
                if candidate.changes:
                    continue
                break
            wave.append(candidate)
            spent_s += proposal.cost_s
            # One that times its own kernels needs the device to itself.
            if candidate.autotunes or len(wave) == self._size:
                break
        return wave

    def _take_through(self, wave: list[Candidate]) -> None:
        pool = self._pool
        leaders = [pool.job_of(row) for row in self._ranking.leaders(list(pool.rows.values()))]
        for job in (job for job in pool.jobs.values() if job not in leaders):
            job.close()
        new = {pool.add(candidate): candidate for candidate in wave}
        while len(new) > 1 and memory_budget.exceeds_memory([*leaders, *new], self._memory):
            if new[last := list(new)[-1]] in self._needed:
                break
            pool.remove(new.pop(last))
        self._waiting = len(new) + len(leaders)
        # Only the first leader is worth a new process: it is what the others have to beat.
        sleeping = [job for job in leaders[:1] if job.worker is None]
        is_alone = any(candidate.autotunes for candidate in new.values())
        at_once = 1 if is_alone else self._budget.at_once
        compile_parallel([*new, *sleeping], partial(self._start, new=new), at_once)
        for job, candidate in new.items():
            if job.row.status == "not_run":
                pool.remove(candidate)
        if any(job.worker for job in new):
            with pool.keeping_quiet_times(leaders):
                pool.time([*leaders, *new], _TIMING_S, lambda: self._left_s() > _SPARE_S)
        self._waiting = 0
        pool.try_leaders(lambda: self._ranking.leaders(list(pool.rows.values())))
        default = pool.jobs[self._baselines[0]]
        # The profile is only there to steer the waves to come, and is of one call.
        is_mix = bool(default.artifacts.traits.traffic.mix)
        if default in new and default.worker and not is_mix and self._next_wave():
            pool.profile(default)

    def _start(self, job: TuneJob, new: dict[TuneJob, Candidate]) -> None:
        if job not in new:
            self._pool.restart(job)
            return
        is_needed = new[job] in self._needed
        if not is_needed and self._left_s() <= 0:
            return
        if any(change.after for change in new[job].changes):
            self._pool.plan_precision(job, self._left_s() / 2)
        job.start(keep_caches=True)
        assert job.worker
        with stopped_when(
            lambda: not is_needed and self._left_s() <= 0, job.worker.close
        ) as stopped:
            try:
                self._pool.verify(job)
            except Failure:
                if not stopped.is_set():
                    raise
        if stopped.is_set():
            job.close()
            fill(job.row, PassResult(status=status_of("timeout", _OUT_OF_BUDGET, "compile")))


def mark_chosen(pool: CandidatePool, ranking: Ranking, chosen: TuneResult | None) -> None:
    """Also sets each row against the default, as far as they were timed at the same stage."""
    rows = pool.rows.values()
    default = next(row for row in rows if row.candidate.is_default)
    if chosen and chosen.standing.confirmed:
        finalists = [row for row in rows if row.standing.confirmed]
        pool.session.run.environment["tuning"]["rivals"] = ranking.rivals(chosen, finalists)
    for row in rows:
        row.standing.chosen = row is chosen
        if default.timing.latency_ms is None:
            row.missing["speedup_over_default"] = "the default was not timed"
        elif is_eligible(row) and row.standing.confirmed == default.standing.confirmed:
            row.standing.speedup_over_default = None
            row.missing["speedup_over_default"] = "the timing was disturbed"
            if is_comparable(row) and is_comparable(default):
                row.standing.speedup_over_default = ranking.speedup(row, default)
                del row.missing["speedup_over_default"]
