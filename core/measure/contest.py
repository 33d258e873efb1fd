"""The paths of one model on one device: compile side by side, measure alone, save as it goes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from crosspath.errors import CrosspathError
from crosspath.measure import fitting
from crosspath.measure.building import build_plans
from crosspath.measure.plans import Plan
from crosspath.models.workload.recipe import Recipe
from crosspath.paths.registry import PathInfo
from crosspath.ranks.jobs import job_for
from crosspath.records import Run, RunResult, ShapesResult
from crosspath.session import Session, open_session
from crosspath.settings import Settings
from crosspath.suites import FINISHED, take_up
from crosspath.workers.messages import Failure
from crosspath.workers.worker import Worker

Row = TypeVar("Row", bound=RunResult | ShapesResult)
_ACTIVITIES = {
    "build": "loading",
    "export": "exporting",
    "lowering": "lowering to JAX",
    "compile": "compiling",
    "run": "verifying",
}


@dataclass
class Entrant(Generic[Row]):
    row: Row
    worker: Worker
    # The worker's caches, which a warm compile starts from.
    folder: Path
    alive: bool = True


class Contest(ABC, Generic[Row]):
    # The worker's class, as "module:Class". Its `verify` fills in a row.
    job: str

    def __init__(self, session: Session, model: str, device: str) -> None:
        self.session, self.settings = session, session.settings
        self.title = f"{model} on {device}"
        self.paths = self.choose(device)
        self.rows = {
            label: self.new_row(path, model=model, path=label, device=device, dtype="")
            for label, path in self.paths.items()
        }
        self._early: dict[str, Entrant[Row]] = {}
        self._compiling: dict[str, Row] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def choose(self, device: str) -> dict[str, PathInfo]: ...

    @abstractmethod
    def new_row(self, path: PathInfo, /, **key: Any) -> Row: ...

    @abstractmethod
    def measure(self, entrants: list[Entrant[Row]], plan: Plan, interleaved: bool) -> None: ...

    @abstractmethod
    def conclude(self) -> None:
        """Fills in what compares rows with each other."""

    def describe(self, plan: Plan) -> None:
        for label, row in self.rows.items():
            own = self.plan_for(label, plan)
            own.model.describe(row, self.settings)
            row.options = row.options | self.paths[label].options
            row.notes += own.notes
            row.warnings += plan.warnings

    def plan_for(self, label: str, plan: Plan) -> Plan:
        return plan.for_path(self.paths[label])

    def start_importing(self, budget: int) -> None:
        """The first paths import their compilers while the model is being built."""
        first = self._slowest_first(autotuning=False)[: self.settings.jobs]
        if budget > 2 * fitting.IDLE_WORKER_BYTES * (len(first) + 1):
            self._early = {label: self.spawn(label) for label in first}

    def hold(self, plan: Plan, budget: int) -> None:
        shortage = fitting.shortage(plan, self.paths.values(), budget)
        while (shortage or plan.failure) and self._early:
            self._early.popitem()[1].worker.close()
        if plan.failure:
            self._give_up(plan.failure)
        elif shortage:
            self.session.progress.show(self.title, "short of memory, so paths run in turn")
            for label, row in self.rows.items():
                row.warnings.append(shortage)
                self._measure_and_close([self._verify(label, plan)], plan, interleaved=False)
        else:
            side_by_side, alone = self._slowest_first(False), self._slowest_first(True)
            entrants = self.session.crew.each(
                lambda label: self._verify(label, plan), side_by_side, self.settings.jobs
            )
            entrants += [self._verify(label, plan) for label in alone]
            entrants.sort(key=lambda entrant: list(self.rows).index(entrant.row.path))
            self._measure_and_close(entrants, plan, interleaved=True)
        self.conclude()
        self.session.save()

    def spawn(self, label: str, folder: Path | None = None, job: str | None = None) -> Entrant[Row]:
        crew, row = self.session.crew, self.rows[label]
        folder = folder or crew.new_folder()
        arguments = (self.paths[label], row.device, self.settings)
        job = job or job_for(self.paths[label], self.settings.ranks) or self.job
        worker = crew.spawn(job, *arguments, on_gpu=row.device != "cpu", folder=folder)
        return Entrant(row, worker, folder)

    def drop(self, entrant: Entrant[Row], failure: Failure) -> None:
        self.session.crew.raise_if_stopped()
        entrant.worker.close()
        entrant.alive = False
        failure.mark(entrant.row)
        self.show(entrant.row, entrant.row.status, done=True)

    def show(self, row: Row, activity: str, done: bool = False) -> None:
        self.session.progress.show(f"{self.title}, {row.path}", activity, done)

    def _slowest_first(self, autotuning: bool) -> list[str]:
        labels = [label for label, path in self.paths.items() if path.autotunes == autotuning]
        return sorted(labels, key=lambda label: -self.paths[label].compile_effort)

    def _verify(self, label: str, plan: Plan) -> Entrant[Row]:
        entrant = self._early.pop(label, None) or self.spawn(label)
        row, worker = entrant.row, entrant.worker
        self.show(row, _ACTIVITIES["build"])
        worker.on_stage = lambda stage: self.show(row, _ACTIVITIES[stage])
        with self._lock:
            self._compiling[label] = row
            for other in self._compiling.values():
                other.compile_overlapped = len(self._compiling) > 1 or bool(
                    other.compile_overlapped
                )
        try:
            verified = worker.ask("verify", plan, row, timeout=self.settings.timeout)
            vars(row).update(vars(verified), compile_overlapped=row.compile_overlapped)
            self.show(row, row.status, done=True)
        except Failure as failure:
            self.drop(entrant, failure)
        except CrosspathError as error:  # the recipe worked once, and not this time
            self.drop(entrant, Failure("failed", worker.stage, error.cause))
        with self._lock:
            del self._compiling[label]
        worker.on_stage = lambda stage: None
        if self.settings.cache:
            row.notes.append("compile times may be warm, because the caches are kept")
        self.session.save()
        return entrant

    def _measure_and_close(
        self, entrants: list[Entrant[Row]], plan: Plan, interleaved: bool
    ) -> None:
        self.measure([entrant for entrant in entrants if entrant.alive], plan, interleaved)
        self.session.crew.each(lambda entrant: entrant.worker.close(), entrants, len(entrants))
        self.session.progress.show(self.title, "done", done=True)

    def _give_up(self, failure: Failure) -> None:
        for row in self.rows.values():
            if row.path == "eager" or failure.status == "unsupported":
                failure.mark(row)
            else:
                row.reason = f"eager gave nothing to compare with: {failure.reason}"


def hold_contests(
    command: str,
    kind: type[Contest[Any]],
    recipes: Sequence[Recipe],
    settings: Settings,
    builder: tuple[Any, ...],
) -> Run:
    """`builder` is the job that builds each model, followed by its own arguments."""
    with open_session(command, settings) as session:
        run, names = session.run, [recipe.name for recipe in recipes]
        run.environment |= {FINISHED: [], "sweep": repr(builder[1:]) if builder[1:] else None}
        if settings.resume:
            take_up(run, settings.out, names)
        waiting = [recipe for recipe in recipes if recipe.name not in run.environment[FINISHED]]
        contests = [kind(session, r.name, device) for r in waiting for device in settings.devices]
        run.results += [row for contest in contests for row in contest.rows.values()]
        run.results.sort(key=lambda row: names.index(row.model))
        if contests:
            _hold_all(session, contests, waiting, builder)
    return run


def _hold_all(
    session: Session, contests: list[Contest[Any]], recipes: list[Recipe], builder: tuple[Any, ...]
) -> None:
    budget = fitting.host_budget(session.settings)
    contests[0].start_importing(budget)
    plans = build_plans(session, recipes, *builder)
    for contest, plan in zip(contests, plans, strict=True):
        contest.describe(plan)
    session.save()
    for contest, plan in zip(contests, plans, strict=True):
        contest.hold(plan, budget)
        if plan.device == session.settings.devices[-1]:
            session.run.environment[FINISHED].append(plan.model.recipe.name)
            session.save()
        session.progress.clear()
