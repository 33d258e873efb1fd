"""`run --against`: two commits or installations, timed in turns and reported as a diff."""

import copy
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.base.errors import CrosspathError
from crosspath.commands.diff.command import diff
from crosspath.commands.run.checkout import check_out
from crosspath.commands.run.passes import default_passes
from crosspath.commands.run.revisions import find_installation, revision_of
from crosspath.commands.run.shared_code import refuse_shared_code
from crosspath.engine.jobs import Job, compile_parallel, make_cases, make_jobs
from crosspath.engine.options import Settings
from crosspath.engine.passes import compute_speedups
from crosspath.engine.path_registry import choose_paths
from crosspath.engine.schedule import Comparison, compare
from crosspath.engine.session import Session, open_session
from crosspath.engine.timing import time_in_rounds
from crosspath.records.artifacts import ModelInfo
from crosspath.records.case import Case, ModelSpec
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.runtime.requests import Compile
from crosspath.storage.run_folder import RunFolder

# A change of a few percent takes more rounds than telling compilers apart does.
_SECONDS_A_PATH, _SECONDS_AGAIN = 4.0, 1.5
# Two processes with the same code can differ by 7%, so a change in this range is timed in more.
_DOUBTFUL, _MORE_PROCESSES = (1.025, 1.15), 3
# A short --timeout is meant for the compilers.
_SHORTEST_CHECKOUT_S = 60.0


def run_against(
    specs: Sequence[ModelSpec], settings: Settings, ref: str | None, python: str | None
) -> Run:
    for spec in specs:
        is_elsewhere = spec.kind == "block" or (spec.is_from_library and spec.source[0] != "/")
        if ref and is_elsewhere:
            raise CrosspathError(
                f"{spec.name} is not in your repository, so it is the same at every commit.",
                "Name your own file or module, or use --against-python.",
            )
    out = settings.out
    with RunFolder(out) as folder:
        with (
            open_session("run", replace(settings, out=out and out / "after")) as after,
            after.beside("run", out and out / "before") as before,
        ):
            _measure_both(before, after, specs, ref, python)
        changes = diff(before.run, after.run)
        if shared := before.run.environment.get("shared_submodules"):
            warning = f"Both sides use the working tree's submodules: {', '.join(shared)}."
            changes.environment["warnings"].append(warning)
        folder.save(changes)
    return changes


def _measure_both(
    before: Session,
    after: Session,
    specs: Sequence[ModelSpec],
    ref: str | None,
    python: str | None,
) -> None:
    scratch, settings = after.pool.new_folder(), after.settings
    limit = max(settings.timeout, _SHORTEST_CHECKOUT_S)
    checkout = check_out(ref, scratch, limit, after.progress.say) if ref else None
    installation = find_installation(python, scratch) if python else None
    label = " ".join(filter(None, [ref and f"at {ref}", python and f"under {python}"]))
    before.run.environment["origin"] = label
    before.run.environment["rounds"] = after.run.environment["rounds"] = secrets.token_hex(8)
    if checkout:
        before.run.environment["commit"] = checkout.commit
        before.run.environment["shared_submodules"] = list(checkout.submodules)
    if installation:
        before.run.environment["versions"] = installation.versions
    other = {r: revision_of(r, label, checkout, installation) for r in specs}
    ours = make_cases(specs, settings, partial(choose_paths, settings.paths))
    theirs = (replace(case, revision=other[case.spec]) for case in ours)
    old, new = make_jobs(before, theirs, RunResult), make_jobs(after, ours, RunResult)
    before.run.results, after.run.results = ([job.row for job in side] for side in (old, new))

    def built(case: Case, model: ModelInfo) -> None:
        if checkout and case.revision:
            refuse_shared_code(case.revision, checkout, model)

    conclude = [_conclude_each_side, _time_in_new_processes]
    passes = replace(default_passes(_SECONDS_A_PATH), conclude=conclude, built=built)
    # A row and its earlier self are neighbours in every round.
    compare(after, [job for pair in zip(old, new, strict=True) for job in pair], passes, False)


def _conclude_each_side(comparison: Comparison[RunResult]) -> None:
    for revision in {job.case.revision for job in comparison.jobs}:
        compute_speedups(comparison.from_revision(revision))


def _time_in_new_processes(comparison: Comparison[RunResult]) -> None:
    pairs = zip(comparison.jobs[::2], comparison.jobs[1::2], strict=True)
    jobs = [job for pair in pairs if _is_doubtful(*(job.row for job in pair)) for job in pair]
    timings = [[job.row.timing.samples_ms for job in jobs]]
    for _ in range(_MORE_PROCESSES if jobs else 0):
        comparison.show("timing again, in new processes")
        # They stand in for the jobs, so that a failure here costs no row.
        spares = [copy.copy(job) for job in jobs]
        for spare in spares:
            spare.row = copy.deepcopy(spare.row)
        compile_parallel(spares, _compile_again, comparison.session.settings.jobs)
        timed = time_in_rounds([spare for spare in spares if spare.worker], _SECONDS_AGAIN)
        if len(timed) == len(jobs) and not any(record.notices for record in timed.values()):
            timings.append([timed[spare].records[0].samples_ms for spare in spares])
        for spare in spares:
            spare.close()
    for job, *own in zip(jobs, *timings, strict=True):
        fewest = min(map(len, own))  # so that each process counts alike
        job.row.samples_ms = [calls for rounds in own for calls in rounds[:fewest]]
        job.row.latency_ms = stats.latency(job.row.samples_ms)


def _is_doubtful(old: RunResult, new: RunResult) -> bool:
    if not (is_comparable(old) and is_comparable(new) and old.timing.interleaved):
        return False
    ratio = stats.speedup(old.timing.samples_ms, new.timing.samples_ms, paired=True).median
    return _DOUBTFUL[0] < max(ratio, 1 / ratio) < _DOUBTFUL[1]


def _compile_again(job: Job[RunResult]) -> None:
    job.start(keep_caches=True)
    job.ask(Compile(job.artifacts))
