"""Searches for the fixes that need no edit, and keeps those that leave the model better off."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from crosspath.commands.breaks.records import BreaksResult, ListRemedies, TryRemedies
from crosspath.engine.jobs import Job
from crosspath.records.breaks import Remedy, SettingTrial, Shortfall
from crosspath.runtime.protocol import Failure

# Each is a trace of the whole model.
MOST_TRIALS = 20


class _Step(NamedTuple):
    trial: SettingTrial
    # For the breaks that it leaves.
    offered: Sequence[Remedy]


class _Search:
    """Adds one remedy at a time to the best so far, since a fix can uncover another break."""

    def __init__(self, job: Job[BreaksResult]) -> None:
        self.job, self.start = job, job.row.trace.as_trial()
        self.steps: dict[tuple[Remedy, ...], _Step] = {}
        self.advised: list[SettingTrial] = []

    def run(self) -> None:
        best = foot = _Step(self.start, self.job.ask(ListRemedies()))
        # Each climb starts afresh, or a setting would stay for a break that an edit has removed.
        for effects in (["none"], ["none", "changes-training"]):
            top = self.climb(foot, effects)
            best = top if self.advise(top.trial, best.trial) else best
        for remedy in (remedy for remedy in foot.offered if remedy.submodules):
            self.advise(self.attempt(self.start, [remedy]).trial, best.trial)
        # These ask more of the user than a line, so each is an offer of its own.
        for remedy in best.offered:
            if remedy.effect in ("drops-outputs", "stops-training"):
                self.advise(self.attempt(best.trial, [remedy]).trial, best.trial)
            elif remedy.effect == "changes-outputs":
                trial = replace(SettingTrial.of([remedy]), lost="changes-outputs")
                self.steps[trial.remedies] = _Step(trial, [])

    def climb(self, at: _Step, effects: Sequence[str]) -> _Step:
        tried: list[list[Remedy]] = []
        while more := next((m for m in _choices(at.offered, effects) if m not in tried), None):
            tried.append(more)
            step = self.attempt(at.trial, more)
            at = at if step.trial.lost else step
        return at

    def attempt(self, best: SettingTrial, more: Sequence[Remedy]) -> _Step:
        remedies = (*best.remedies, *more)
        if remedies in self.steps:
            return self.steps[remedies]
        if len(self.steps) >= MOST_TRIALS:
            self.job.row.missing["settings_tried"] = f"the search ends after {MOST_TRIALS} trials"
            return _Step(replace(SettingTrial.of(remedies), lost="failed"), [])
        self.job.show("trying a fix")
        trial = self.job.ask(TryRemedies(remedies))
        if any(remedy.argument for remedy in more):
            trial = _with_ops_left_to_the_caller(trial, best)
        left = trial.breaks_left
        removed = [p for p in self.start.breaks_left or () if left is not None and p not in left]
        trial = replace(trial, added=len(more), removed=removed, lost=self.shortfall(trial, best))
        self.steps[remedies] = _Step(trial, [] if trial.lost else self.job.ask(ListRemedies()))
        return self.steps[remedies]

    def shortfall(self, trial: SettingTrial, best: SettingTrial) -> Shortfall | None:
        if trial.breaks_left is None:
            return "failed"
        if set(trial.at_recompile_limit) - set(best.at_recompile_limit):
            return "recompile-limit"
        if (trial.recompiles or 0) > (self.start.recompiles or 0):
            return "more-recompiles"
        if (trial.ops_outside_graphs or 0) > (self.start.ops_outside_graphs or 0):
            return "more-in-eager"
        return None if trial.graphs and _has_fewer_breaks(trial, best) else "no-fewer-breaks"

    def advise(self, trial: SettingTrial, best: SettingTrial) -> bool:
        if trial.lost or not _has_fewer_breaks(trial, best):
            return False
        # A step on the way may raise the share, by taking compiled ops away. The last may not.
        if (trial.uncompiled_share or 0) > (self.start.uncompiled_share or 0):
            self.steps[trial.remedies] = _Step(replace(trial, lost="more-in-eager"), [])
            return False
        self.advised.append(trial)
        return True


def try_fixes(job: Job[BreaksResult]) -> None:
    search = _Search(job)
    try:
        search.run()
    except Failure as failure:  # the worker is gone, but the breaks are known
        job.row.missing["settings_tried"] = f"not every fix was tried: {failure.reason}"
    trials = (step.trial for step in search.steps.values())
    job.row.settings_tried = [replace(each, is_advised=each in search.advised) for each in trials]


def _choices(offered: Sequence[Remedy], effects: Sequence[str]) -> list[list[Remedy]]:
    """Each alone, and the settings together too, since one line can need two."""
    allowed = [remedy for remedy in offered if remedy.effect in effects and not remedy.submodules]
    allowed.sort(key=lambda remedy: remedy.effect != "none")
    settings = [remedy for remedy in allowed if remedy.is_setting]
    edits = [[remedy] for remedy in allowed if not remedy.is_setting]
    return [*edits, *([each] for each in settings), *filter(None, [settings])]


def _has_fewer_breaks(trial: SettingTrial, best: SettingTrial) -> bool:
    return len(trial.breaks_left or ()) < len(best.breaks_left or ())


def _with_ops_left_to_the_caller(trial: SettingTrial, best: SettingTrial) -> SettingTrial:
    """What the model no longer computes, such as its loss, its caller has to, in eager."""
    if not trial.ops:
        return trial
    moved = max(0, (best.ops or 0) - trial.ops)
    outside, ops = (trial.ops_outside_graphs or 0) + moved, trial.ops + moved
    return replace(trial, ops=ops, ops_outside_graphs=outside, uncompiled_share=outside / ops)
