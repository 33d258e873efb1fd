"""After the search: the leaders and the default are timed again, each in a fresh process."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from crosspath.analysis.speedups import compare_with_eager
from crosspath.commands.export.folder import export_to
from crosspath.commands.tune.budget import Budget
from crosspath.commands.tune.pool import CandidatePool, TuneJob
from crosspath.commands.tune.ranking import Ranking, is_eligible
from crosspath.commands.tune.records import TuneResult
from crosspath.commands.tune.search import mark_chosen
from crosspath.engine.jobs import compile_parallel
from crosspath.engine.knobs import Knob
from crosspath.runtime.protocol import Failure

_TIMING_S = 1.0
# A disturbed timing is repeated while this much of the budget is left.
_SPARE_S = 20.0
_FROM_FOLDER = """\
{hint}import runpy
fast = runpy.run_path({loader!r})['load']()
"""
_HINT = "# Only crosspath can make this graph. Add `--to exported` to the command to write it.\n"


def decide(pool: CandidatePool, ranking: Ranking, budget: Budget, to: Path | None) -> None:
    """If the winner cannot be exported, the next best gets its turn."""
    rows = list(pool.rows.values())
    for row in (row for row in rows if row.timing.latency_ms):
        row.standing.search_ms = ranking.figure(row)
    finalists: list[TuneResult] = []
    while True:
        chosen = ranking.pick(finalists)
        if chosen is None and not any(map(is_eligible, rows)):
            break
        if chosen is None:
            finalists = _confirm(pool, ranking, budget)
        elif to is None or _is_handed_over(pool, pool.job_of(chosen), to):
            break
        else:
            finalists = []
    mark_chosen(pool, ranking, chosen)
    if chosen and chosen.summary.snippet is None and not pool.in_program:
        winner = next(each for each, row in pool.rows.items() if row is chosen)
        _load_from_folder(pool.jobs[winner], winner.changes, to)


def _confirm(pool: CandidatePool, ranking: Ranking, budget: Budget) -> list[TuneResult]:
    rows = list(pool.rows.values())
    baselines = [r for r in rows if r.candidate.is_default or r.is_eager]
    chosen = [*ranking.leaders(rows), *(row for row in baselines if row.timing.latency_ms)]
    jobs = list(dict.fromkeys(map(pool.job_of, chosen)))
    pool.close()
    for row in rows:
        row.standing.confirmed = False
    pool.session.progress.say(
        f"timing again in fresh processes: {', '.join(j.row.path for j in jobs)}"
    )
    compile_parallel(jobs, pool.restart, budget.at_once)
    pool.time(jobs, _TIMING_S, lambda: budget.left_s > _SPARE_S)
    finalists = [job.row for job in jobs if job.worker]
    for row in finalists:
        row.standing.confirmed = True
    pool.try_leaders(lambda: ranking.leaders(finalists)[:1])
    judged = None
    while (best := ranking.pick(finalists)) and best is not judged:
        pool.judge_steps(pool.job_of(judged := best))
        pool.try_leaders(lambda: ranking.leaders(finalists)[:1])
    compare_with_eager(finalists)
    mark_chosen(pool, ranking, ranking.pick(finalists))
    pool.session.save()
    return finalists


def _is_handed_over(pool: CandidatePool, job: TuneJob, to: Path) -> bool:
    if pool.in_program and job.row.is_eager:  # the program has that already
        return True
    try:
        if job.case.lists_kernels or job.worker is None:
            job.case = replace(job.case, lists_kernels=False)
            pool.restart(job)
        job.row.exported = export_to(job, to)
    except Failure as failure:
        job.row.missing["exported"], job.row.traceback = failure.reason, failure.traceback
    return bool(job.row.exported)


def _load_from_folder(job: TuneJob, changes: Sequence[Knob], to: Path | None) -> None:
    """For a graph that plain PyTorch would not give: XLA's, or one that carries state."""
    if job.case.path.export_kind == "stand-alone" and all(knob.ships for knob in changes):
        job.row.summary.snippet = _FROM_FOLDER.format(
            hint="" if to else _HINT, loader=str(Path(to or "exported", "loader.py"))
        )
    else:
        job.row.missing["snippet"] = "this path does not say how to get it without crosspath"
