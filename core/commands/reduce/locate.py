"""The pass that pins a fault down. A candidate that ends its worker is an answer like any other."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.base.text import plural
from crosspath.commands.reduce.records import (
    CheckTracing,
    CheckWhole,
    DescribeFault,
    Fault,
    OpenReduction,
    Reduced,
    ReducedProgram,
    RunScript,
    TryNext,
    TrySettings,
    WholeAnswer,
    Witness,
    WriteWholeScript,
)
from crosspath.engine.jobs import Job, fill
from crosspath.engine.schedule import Comparison
from crosspath.records.checks import Status, Trial
from crosspath.records.measurements import Blame, RunResult
from crosspath.records.path_info import EAGER
from crosspath.records.row import PassResult
from crosspath.runtime.protocol import Failure, Reply, Request

FAULTY = ("wrong", "imprecise", "failed", "crashed", "timeout")
# For the line of each row that is located without being asked.
UNASKED_SECONDS = 30.0


def fault_of(job: Job[RunResult], in_full: bool) -> Fault | None:
    """On the example if it has one there, and otherwise on the first trial that has."""
    row, steps = job.row, job.row.consecutive
    if job.error or row.compiler == EAGER or row.notice("eager-overflows"):
        return None
    if job.case.transforms.kernel_files:  # no part of the model has its kernels
        return None
    own = Trial("", status=row.status, reason=row.reason)
    if row.notice("eager-raises") and own.status != "wrong":
        return None
    faulty = [trial for trial in (own, *row.trials) if trial.status in FAULTY]
    if (found := min(faulty, key=lambda each: each.status == "imprecise", default=None)) is None:
        return None
    inputs = job.artifacts.trials.inputs if job.artifacts.trials else []
    trial = next((each for each in inputs if each.name == found.name), None)
    # To the judge of one call, too much rounding is wrong.
    status: Status = "wrong" if found.status == "imprecise" else found.status
    reason = (found.reason or "").removeprefix(f"at step {steps.first_bad_step}, ")
    fault = Fault(job.artifacts, status, reason, trial, in_full, row.compilation.details)
    if trial:
        return fault
    if row.notice("own-backward-wrong"):
        return replace(fault, by_own_backward=True)
    if steps.only_by_steps and steps.first_bad_step:
        asked = bool(job.session.settings.steps)
        return replace(fault, calls=steps.first_bad_step, by_steps=True, steps_in_full=asked)
    wrong = (check.call for check in row.correctness.outputs if check.status == "wrong")
    return replace(fault, calls=min(wrong, default=2 if status == "failed" else 1))


def locate(comparison: Comparison[RunResult]) -> None:
    """With --locate, each wrong or failed row. Without, only the line of lost precision."""
    settings = comparison.session.settings
    for job in comparison.jobs:
        fault = fault_of(job, in_full=False) if settings.locate or _loses_precision(job) else None
        if fault is None or fault.status not in ("wrong", "failed"):
            continue
        budget = settings.timeout if settings.locate else min(UNASKED_SECONDS, settings.timeout)
        *_, found = shrink(job, fault, budget, only_line=not settings.locate)
        missing = {key: why for key, why in found.missing.items() if key in ("location", "cure")}
        fill(job.row, PassResult(found.records[0], missing=missing))


def _loses_precision(job: Job[RunResult]) -> bool:
    row, case = job.row, job.case
    has_nan = row.status == "wrong" and any(c.not_finite for c in row.correctness.outputs)
    return (has_nan or row.status == "imprecise") and case.ranks == 1 and not case.revision


def shrink(
    job: Job[RunResult], fault: Fault, budget: float, only_line: bool = False
) -> Iterator[Reduced]:
    """Yields the best so far as it goes, so that Ctrl-C loses nothing."""
    search = _Search(job, fault, budget, only_line)
    job.close()
    try:
        yield from search.run()
    finally:
        job.close()
        job.show(job.row.status, done=True)
    yield search.found


class _Search:
    def __init__(self, job: Job[RunResult], fault: Fault, budget: float, only_line: bool) -> None:
        self._job, self._fault, self._budget, self._only_line = job, fault, budget, only_line
        self._end = time.monotonic() + budget
        self.found: Reduced = PassResult(Blame(), ReducedProgram())

    def run(self) -> Iterator[Reduced]:
        job, whole = self._job, WholeAnswer(self.found)
        is_step_function = self._fault.artifacts.trains and not job.row.train
        if not self._only_line or self._fault.by_steps or is_step_function:
            with self._stage("checking the whole model", "culprit", "location", "script"):
                whole = self._ask(CheckWhole())
                yield self._take(whole.found)
        if whole.witness and self._wants_a_cure():
            with self._stage("trying settings", "cure"):
                yield self._take(self._ask(TrySettings(whole.witness)))
        with self._stage("looking for its line", "culprit", "ops", "location", "script"):
            if whole.in_tracing and (traced := self._ask(CheckTracing())):
                yield self._take(traced)
            elif whole.in_ops:
                yield from self._fewer_ops()
        if self._fault.in_full:
            with self._stage("trying the script", "script"):
                self._settle_script(whole.witness)

    def _wants_a_cure(self) -> bool:
        if self._only_line or self.found.records[0].culprit == EAGER:
            return False
        is_safe = self._fault.status in ("wrong", "failed")
        return is_safe and bool(self._job.case.path.takes_compile_options)

    def _fewer_ops(self) -> Iterator[Reduced]:
        fault, answers, ops = self._fault, list[bool](), None
        while time.monotonic() < self._end:
            try:
                has_fault = self._ask(TryNext(tuple(answers)))
            except Failure as failure:  # an exception comes as an answer, so a crash or a hang
                has_fault = failure.status == fault.status and fault.status != "failed"
            if has_fault is None:
                break
            answers.append(has_fault)
            if has_fault and fault.in_full:
                yield self._take(self._ask(DescribeFault(tuple(answers), check_stages=False)))
                ops = self.found.records[1].ops
            left = f", down to {plural(len(ops), 'op')}" if ops else ""
            self._job.show(f"reducing: {len(answers)} tried{left}")
        else:
            if not fault.in_full:  # the last of many ops is no answer
                raise Failure("timeout", "run", "time ran out")
            self.found.notices.append(notice("out-of-budget", seconds=self._budget))
        self._job.show("checking each stage")
        yield self._take(self._ask(DescribeFault(tuple(answers), not self._only_line)))

    def _settle_script(self, witness: Witness | None) -> None:
        """The whole model's takes the place of one that does not show the fault."""
        blame, reduced = self.found.records

        def shows_fault(script: str | None) -> bool:
            if script is None or self._fault.status == "timeout":
                return bool(script)
            return self._ask(RunScript(script))

        if shows_fault(reduced.script):
            return
        if witness:
            whole = self._ask(WriteWholeScript(witness, blame.culprit or self._job.row.path))
            if (works := shows_fault(whole.records[1].script)) or not reduced.script:
                self._take(whole)
            if works:
                return
        if reduced.script:
            self.found.notices.append(notice("script-passes"))

    def _take(self, better: Reduced) -> Reduced:
        """What it leaves open stays as it was."""
        found = self.found
        if better.records[0].location:
            found.records[0].other_lines = []
        for record, new in zip(found.records, better.records, strict=True):
            vars(record).update({key: value for key, value in vars(new).items() if value})
        known = vars(found.records[0]) | vars(found.records[1])
        # Why no stage could be blamed on the whole model says more than why no part was found.
        kept = {key: why for key, why in found.missing.items() if key == "culprit"}
        reasons = found.missing | better.missing | ({} if better.records[1].ops else kept)
        found.missing = {key: why for key, why in reasons.items() if not known[key]}
        found.notices += better.notices
        return found

    @contextlib.contextmanager
    def _stage(self, activity: str, *figures: str) -> Iterator[None]:
        """One that fails costs only the figures that it was to give."""
        self._job.show(activity)
        try:
            yield
        except (Failure, CrosspathError) as error:
            why = f"{activity} stopped: {error}"
            if not self._fault.in_full and time.monotonic() >= self._end:
                why = f"its line was not found in {self._budget:g} s; `crosspath reduce` has longer"
            self._take(PassResult(Blame(), ReducedProgram(), missing=dict.fromkeys(figures, why)))

    def _ask(self, request: Request[Reply]) -> Reply:
        job = self._job
        if job.worker is None:
            job.start(OpenReduction(job.case, self._fault), keep_caches=True)
        try:
            left = max(self._end - time.monotonic(), 1.0) if self._only_line else None
            return job.ask(request, left)
        except Failure:
            job.close()
            raise
