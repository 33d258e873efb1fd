"""`run`: compile side by side, time alone, and save each row as it changes."""

import threading
from collections.abc import Sequence

from crosspath.errors import CrosspathError
from crosspath.measure import fitting
from crosspath.measure.building import build_plans
from crosspath.measure.plans import Plan
from crosspath.measure.timing import Entrant, compare_with_eager, time_in_rounds
from crosspath.models.workload.recipe import Recipe
from crosspath.paths.registry import choose_paths
from crosspath.records import RAN, Result, Run, RunResult
from crosspath.session import Session, open_session
from crosspath.settings import Settings
from crosspath.workers.messages import Failure

_BUILDER = "crosspath.measure.builder:Builder"
_TRIAL = "crosspath.measure.trial:Trial"
_FIGURES = ("error", "latency_ms", "compile_s", "peak_memory_bytes", "kernel_count")
ACTIVITIES = {
    "build": "loading",
    "export": "exporting",
    "lowering": "lowering to JAX",
    "compile": "compiling",
    "run": "verifying",
}


def run_recipes(recipes: Sequence[Recipe], settings: Settings) -> Run:
    for device in settings.devices:
        choose_paths(settings.paths, device)
    with open_session("run", settings) as session:
        budget = fitting.host_budget(settings)
        contests = [Contest(session, r.name, d) for r in recipes for d in settings.devices]
        session.run.results = [row for contest in contests for row in contest.rows.values()]
        contests[0].start_importing(budget)
        plans = build_plans(session, recipes, _BUILDER)
        for contest, plan in zip(contests, plans, strict=True):
            contest.describe(plan)
        session.save()
        for contest, plan in zip(contests, plans, strict=True):
            contest.hold(plan, budget)
            session.progress.clear()
    return session.run


def mark_unanswerable(rows: Sequence[Result], failure: Failure) -> None:
    """Eager could not run, so no other path was tried."""
    for row in rows:
        if row.path == "eager" or failure.status == "unsupported":
            failure.mark(row)
        else:
            row.reason = f"eager gave nothing to compare with: {failure.reason}"


class Contest:
    """The paths of one model on one device."""

    def __init__(self, session: Session, model: str, device: str) -> None:
        self._session, self._settings = session, session.settings
        self._paths = choose_paths(session.settings.paths, device)
        self._title, self._on_gpu = f"{model} on {device}", device != "cpu"
        self.rows = {
            label: RunResult(model=model, path=label, device=device, dtype="")
            for label in self._paths
        }
        self._early: dict[str, Entrant] = {}
        self._compiling: list[RunResult] = []
        self._lock = threading.Lock()

    def start_importing(self, budget: int) -> None:
        """The first paths import their compilers while the model is being built."""
        first = self._slowest_first(autotuning=False)[: self._settings.jobs]
        if budget > 2 * fitting.IDLE_WORKER_BYTES * (len(first) + 1):
            self._early = {label: self._spawn(label) for label in first}

    def describe(self, plan: Plan) -> None:
        for row in self.rows.values():
            plan.model.describe(row, self._settings)
            row.weight_bytes = plan.model.weight_bytes
            row.notes += plan.notes
            row.warnings += plan.warnings

    def hold(self, plan: Plan, budget: int) -> None:
        rows = list(self.rows.values())
        shortage = fitting.shortage(plan, self._paths.values(), budget)
        while (shortage or plan.failure) and self._early:
            self._early.popitem()[1].worker.close()
        if plan.failure:
            mark_unanswerable(rows, plan.failure)
        elif shortage:
            self._session.progress.show(self._title, "short of memory, so paths run in turn")
            for label, row in self.rows.items():
                row.warnings.append(shortage)
                self._measure([self._verify(label, plan)], plan, interleaved=False)
        else:
            entrants = self._session.crew.each(
                lambda label: self._verify(label, plan),
                self._slowest_first(autotuning=False),
                self._settings.jobs,
            )
            entrants += [self._verify(label, plan) for label in self._slowest_first(True)]
            entrants.sort(key=lambda entrant: list(self.rows).index(entrant.row.path))
            self._measure(entrants, plan, interleaved=True)
        compare_with_eager(rows)
        for row in rows:
            for figure in _FIGURES:
                if getattr(row, figure) is None:
                    row.missing.setdefault(figure, f"the row is {row.status}")
        self._session.save()

    def _slowest_first(self, autotuning: bool) -> list[str]:
        labels = [label for label, path in self._paths.items() if path.autotunes == autotuning]
        return sorted(labels, key=lambda label: -self._paths[label].compile_effort)

    def _spawn(self, label: str, beside: Entrant | None = None) -> Entrant:
        crew, path, row = self._session.crew, self._paths[label], self.rows[label]
        folder = beside.folder if beside else crew.new_folder()
        worker = crew.spawn(
            _TRIAL, path, row.device, self._settings, on_gpu=self._on_gpu, folder=folder
        )
        return Entrant(row, worker, folder)

    def _verify(self, label: str, plan: Plan) -> Entrant:
        entrant = self._early.pop(label, None) or self._spawn(label)
        row, worker = entrant.row, entrant.worker
        self._show(row, ACTIVITIES["build"])
        worker.on_stage = lambda stage: self._show(row, ACTIVITIES[stage])
        with self._lock:
            self._compiling.append(row)
            for other in self._compiling:
                other.compile_overlapped = len(self._compiling) > 1 or bool(
                    other.compile_overlapped
                )
        try:
            verified = worker.ask("verify", plan, row, timeout=self._settings.timeout)
            vars(row).update(vars(verified), compile_overlapped=row.compile_overlapped)
            row.missing["latency_ms"] = "the run ended before this row was timed"
            self._show(row, row.status, done=True)
        except Failure as failure:
            self._drop(entrant, failure)
        except CrosspathError as error:  # the recipe worked once, and not this time
            self._drop(entrant, Failure("failed", worker.stage, error.cause))
        with self._lock:
            self._compiling = [other for other in self._compiling if other is not row]
        if row.compile_s and self._settings.cache:
            row.notes.append("compile times may be warm, because --cache keeps the caches")
        self._session.save()
        return entrant

    def _measure(self, entrants: list[Entrant], plan: Plan, interleaved: bool) -> None:
        session, timeout = self._session, self._settings.timeout
        session.progress.show(self._title, "timing")
        time_in_rounds([e for e in entrants if e.row.status in RAN], self._settings, self._drop)
        entrants = [entrant for entrant in entrants if entrant.row.status in RAN]
        for entrant in entrants:
            entrant.row.interleaved = interleaved
            if entrant.row.latency_ms:
                del entrant.row.missing["latency_ms"]
        compare_with_eager([entrant.row for entrant in entrants if interleaved])
        session.save()
        session.progress.show(self._title, "counting kernels and memory")

        def inspect(entrant: Entrant) -> None:
            try:
                vars(entrant.row).update(
                    vars(entrant.worker.ask("inspect", entrant.row, timeout=timeout))
                )
            except Failure as failure:
                for figure in ("peak_memory_bytes", "kernel_count"):
                    entrant.row.missing[figure] = f"measuring it failed: {failure.reason}"
            entrant.worker.close()

        # On a GPU this times kernels, and so is done alone.
        session.crew.each(inspect, entrants, 1 if self._on_gpu else self._settings.jobs)
        for entrant in entrants if self._settings.warm_cache else ():
            self._compile_warm(entrant, plan)
        session.progress.show(self._title, "done", done=True)

    def _compile_warm(self, cold: Entrant, plan: Plan) -> None:
        row = cold.row
        if not row.compile_s:
            return
        self._show(row, "compiling again, on a warm cache")
        worker = self._spawn(row.path, beside=cold).worker
        try:
            row.warm_compile_s = worker.ask("compile", plan, timeout=self._settings.timeout)
        except (Failure, CrosspathError) as error:
            row.missing["warm_compile_s"] = str(error)
        worker.close()
        self._show(row, row.status, done=True)

    def _drop(self, entrant: Entrant, failure: Failure) -> None:
        self._session.crew.raise_if_stopped()
        entrant.worker.close()
        failure.mark(entrant.row)
        entrant.row.missing.pop("latency_ms", None)
        self._show(entrant.row, entrant.row.status, done=True)

    def _show(self, row: RunResult, activity: str, done: bool = False) -> None:
        self._session.progress.show(f"{self._title}, {row.path}", activity, done)
