"""The candidates' jobs, and the passes that `tune` takes them through."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosspath.base.notices import notice
from crosspath.commands.tune.planner import Candidate
from crosspath.commands.tune.precision import LowerPrecisions
from crosspath.commands.tune.records import DescribeCandidate, TuneResult
from crosspath.engine import passes
from crosspath.engine.jobs import Job, fill, make_jobs, note
from crosspath.engine.rounding import tell_rounding_from_faults
from crosspath.engine.schedule import Comparison
from crosspath.engine.session import Session
from crosspath.engine.steps import judge_steps_of
from crosspath.engine.trials import prepare_trials, try_inputs
from crosspath.records.artifacts import Artifacts
from crosspath.records.case import Case
from crosspath.records.measurements import KernelList
from crosspath.reports import notices
from crosspath.runtime.requests import MeasureMemory, Verify

TuneJob = Job[TuneResult]
# Added to a row's complexity: for losing precision, and with --to, for needing the model's code.
_LOSSY, _NEEDS_CODE = 3, 100
_RETIMINGS = 2


class CandidatePool:
    def __init__(
        self,
        session: Session,
        artifacts: Artifacts,
        default: Case,
        allowed_error: float | None,
        exports: bool,
        memory_limit: int | None,
        in_program: bool = False,
    ) -> None:
        self.session, self._artifacts, self.in_program = session, artifacts, in_program
        self.jobs: dict[Candidate, TuneJob] = {}
        self._default, self._allowed_error, self._exports = default, allowed_error, exports
        # All share their compilers' caches, or the budget would go to building headers.
        self._caches = session.pool.new_folder()
        self._artifact_dirs: dict[Candidate, Path] = {}
        self._tried: set[TuneJob] = set()
        self._stepped: set[TuneJob] = set()
        # What the latest timing took for each row.
        self.timing_s = 0.0
        # The trials' references are made while the first wave compiles.
        (first,) = make_jobs(session, [default], TuneResult)
        first.artifacts = artifacts
        self._preparing = ThreadPoolExecutor(1).submit(prepare_trials, first.in_eager())
        self._precisions, self._memory_limit = LowerPrecisions(allowed_error or 0.0), memory_limit

    @property
    def rows(self) -> dict[Candidate, TuneResult]:
        return {candidate: job.row for candidate, job in self.jobs.items()}

    def job_of(self, row: TuneResult) -> TuneJob:
        return next(job for job in self.jobs.values() if job.row is row)

    def add(self, candidate: Candidate, earlier: TuneResult | None = None) -> TuneJob:
        is_default = candidate == Candidate(self._default.path)
        artifact_dir = self._artifact_dirs.setdefault(
            candidate.graph, self._caches / str(len(self.jobs))
        )
        case = candidate.case(self._default, self._allowed_error, artifact_dir)
        # In a program too, a graph has to refuse the calls that it does not hold for.
        case = replace(case, lists_kernels=is_default, for_export=self._exports or self.in_program)
        if earlier and (kept := earlier.candidate.kept_in_float32):
            case = replace(case, transforms=replace(case.transforms, kept=tuple(kept)))
        (job,) = make_jobs(self.session, [case], TuneResult)
        job.take(self._artifacts)
        row, path = job.row, candidate.path
        row.candidate.base_path = path.name
        row.candidate.changes = candidate.names
        row.candidate.threads, row.candidate.is_default = case.threads, is_default
        row.candidate.is_lossy = any(change.is_lossy for change in candidate.changes)
        for each in case.transforms.buckets:
            row.candidate.buckets["{} [{}]".format(*each.inputs[0])] = list(each.sizes)
        if self._exports and not path.export_kind:
            row.missing["exported"] = "this path has no files to export"
        job.row, job.folder = earlier or row, self._caches
        self.jobs[candidate] = job
        self.session.run.results.append(job.row)
        return job

    def remove(self, candidate: Candidate) -> None:
        row = self.jobs.pop(candidate).row
        self.session.run.results = [each for each in self.session.run.results if each is not row]

    def close(self) -> None:
        for job in self.jobs.values():
            job.close()

    def verify(self, job: TuneJob) -> None:
        """Its worker has just been started."""
        row, started = job.row, time.monotonic()
        try:
            passes.verify_on_all_calls(job)
            if row.correctness.error is not None or row.status == "unverified":
                fill(row, job.ask(DescribeCandidate()))
        finally:
            row.standing.cost_s = time.monotonic() - started
        if self._exports and not self.in_program and job.case.path.export_kind != "stand-alone":
            row.compilation.complexity += _NEEDS_CODE
        if row.candidate.is_lossy:
            row.compilation.complexity += _LOSSY
            self._precisions.hold_to_allowed_error(job)
        else:
            tell_rounding_from_faults(job, passes.verify_on_all_calls)
            if row.status == "unverified" and job.artifacts.draws_random:
                judge_steps_of(job)
                if row.status == "ok" and job.worker is None:
                    self.restart(job)
        self._charge_for_shared_graph(job)
        if row.status != "ok" or not row.compilation.took_effect:
            row.missing["latency_ms"] = "it cannot be chosen, so it was not timed"
            job.close()
        elif self._memory_limit:
            self._hold_to_memory_limit(job, self._memory_limit)
        elif job.artifacts.traits.traffic.buckets:  # what they cost is shown beside the others
            passes.or_missing(job, MeasureMemory(), ("peak_memory_bytes",))

    def judge_steps(self, job: TuneJob) -> None:
        """It may end the worker. The steps' reference would share a lower precision."""
        if job not in self._stepped and not job.row.candidate.is_lossy:
            self._stepped.add(job)
            judge_steps_of(job)

    def plan_precision(self, job: TuneJob, seconds: float) -> None:
        self._preparing.result()  # a plan has to pass the trials
        self._precisions.give_plan(job, seconds)

    def restart(self, job: TuneJob) -> None:
        """A fresh process, which is verified again but leaves the row its first compile's time."""
        job.show("starting again")
        was_right = job.row.status == "ok"
        job.start(keep_caches=True)
        again = job.ask(Verify(job.artifacts)).status
        if again and again.status != "ok":
            job.row.status, job.row.reason = again.status, f"in a second process: {again.reason}"
        passes.send_calls(job)
        if was_right and job.row.status == "unverified" and job.artifacts.draws_random:
            job.row.status, job.row.reason = "ok", None  # its twin had eager's random numbers

    def time(
        self, jobs: Sequence[TuneJob], seconds_each: float, has_time: Callable[[], bool]
    ) -> None:
        """Again, if other work disturbed it and there is time."""
        for _ in range(1 + _RETIMINGS):
            self._time_once(jobs, seconds_each)
            if not (any(job.row.disturbed for job in jobs if job.worker) and has_time()):
                break

    @contextlib.contextmanager
    def keeping_quiet_times(self, jobs: Sequence[TuneJob]) -> Iterator[None]:
        """A disturbed timing does not replace one that was not."""
        rows = (job.row for job in jobs if job.row.timing.latency_ms and not job.row.disturbed)
        quiet = [(row, row.timing, row.standing.timed_in) for row in rows]
        yield
        for row, timing, timed_in in quiet:
            if row.disturbed:
                _forget_disturbance(row)
                row.timing, row.standing.timed_in = timing, timed_in

    def _time_once(self, jobs: Sequence[TuneJob], seconds_each: float) -> None:
        comparison = self.comparison(jobs)
        number = 1 + max(row.standing.timed_in or 0 for row in self.rows.values())
        for row in (job.row for job in comparison.alive):
            row.timed_in, row.missing["latency_ms"] = number, "the run was stopped"
            _forget_disturbance(row)
        self._preparing.result()
        if count := len(comparison.alive):
            started = time.monotonic()
            passes.time(comparison, seconds_each)
            self.timing_s = (time.monotonic() - started) / count

    def try_leaders(self, leaders: Callable[[], Sequence[TuneResult]]) -> None:
        """Only a row that may win is worth the trials. If it fails one, the next moves up."""
        while jobs := [
            job
            for job in map(self.job_of, leaders())
            if job.worker and job not in self._tried and not job.row.trials
        ]:
            self._tried.update(jobs)
            self._preparing.result()
            try_inputs(self.comparison(jobs))
            for job in jobs:
                if not job.row.candidate.is_lossy:
                    tell_rounding_from_faults(job, passes.verify_on_all_calls)

    def profile(self, job: TuneJob) -> None:
        """Finds where its time goes. Looking changes the program, so its worker is closed."""
        comparison, row = self.comparison([job]), job.row
        passes.split_host_time(comparison)
        passes.list_kernels(comparison, stages=False)
        passes.measure_roofline(comparison)
        row.listing = KernelList()
        job.close()

    def comparison(self, jobs: Sequence[TuneJob]) -> Comparison[Any]:
        return Comparison(self.session, list(jobs))

    def _hold_to_memory_limit(self, job: TuneJob, limit: int) -> None:
        passes.or_missing(job, MeasureMemory(), ("peak_memory_bytes",))
        needed = job.row.needed_bytes
        job.row.standing.fits = needed is not None and needed <= limit

    def _charge_for_shared_graph(self, job: TuneJob) -> None:
        sharing = (j for j in self.jobs.values() if j.case.artifact_dir == job.case.artifact_dir)
        first = next(
            itertools.dropwhile(lambda each: each.row.compilation.compile_s is None, sharing)
        ).row
        if first is not job.row and (first.compilation.compile_s or 0) > (
            job.row.compilation.compile_s or 0
        ):
            job.row.compilation.compile_s = first.compilation.compile_s
            note(job.row, notice("shared-compile"))


def _forget_disturbance(row: TuneResult) -> None:
    """That of an earlier timing says nothing of the next."""
    for old in [
        each for each in row.notices if each.code == "disturbed" and "cores" in each.figures
    ]:
        row.notices.remove(old)
        row.warnings.remove(notices.sentence(old))
