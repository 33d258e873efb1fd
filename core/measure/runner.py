"""`run`: each path's latency, kernels and memory, set against eager's."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from crosspath.errors import CrosspathError
from crosspath.locate import search
from crosspath.measure import limits, stats
from crosspath.measure.contest import Contest, Entrant, hold_contests
from crosspath.measure.plans import Plan
from crosspath.measure.timing import Runner, time_in_rounds
from crosspath.models.workload.recipe import Recipe
from crosspath.paths.registry import PathInfo, choose_paths, with_quantised
from crosspath.records import RAN, Run, RunResult
from crosspath.settings import Settings
from crosspath.workers.messages import Failure

_FIGURES = ("error", "latency_ms", "compile_s", "peak_memory_bytes", "kernel_count", "kernels")


class RunContest(Contest[RunResult]):
    job = "crosspath.measure.trial:Trial"
    command = "run"
    seconds_a_path = 1.5
    # Whether to keep each Triton kernel's IR and assembly.
    stages = False

    def choose(self, device: str) -> dict[str, PathInfo]:
        return with_quantised(choose_paths(self.settings.paths, device), self.settings.quantize)

    def new_row(self, path: PathInfo, /, **key: Any) -> RunResult:
        return RunResult(**key)

    def describe(self, plan: Plan) -> None:
        super().describe(plan)
        for label, row in self.rows.items():
            own = self.plan_for(label, plan)
            row.weight_bytes, row.quantization_error = (
                own.model.weight_bytes,
                own.quantization_error,
            )

    def measure(self, entrants: list[Entrant[RunResult]], plan: Plan, interleaved: bool) -> None:
        session = self.session
        session.progress.show(self.title, "timing")
        for entrant in entrants:
            del entrant.row.missing["latency_ms"]
        runners = [Runner(e.worker, e.row.samples_ms, partial(self.drop, e)) for e in entrants]
        for runner, entrant in zip(runners, entrants, strict=True):
            runner.calibration = entrant.row.calibration_ms
        disturbance = time_in_rounds(runners, self.settings, plan, self.seconds_a_path)
        entrants = [entrant for entrant in entrants if entrant.alive]
        for row in (entrant.row for entrant in entrants):
            row.interleaved, row.latency_ms = interleaved, stats.latency_if_steady(row.samples_ms)
            row.warnings += [disturbance] if disturbance else []
            if row.latency_ms is None:
                row.missing["latency_ms"] = "it kept compiling while the clock ran"
            elif plan.model.tokens:
                row.tokens_per_s = 1000 * plan.model.tokens / row.latency_ms.median
        session.save()
        session.progress.show(self.title, "counting kernels and memory")
        # On a GPU this times kernels, and so is done alone.
        session.crew.each(self._inspect, entrants, 1 if plan.on_gpu else self.settings.jobs)
        session.progress.show(self.title, "reading and timing kernels")
        for entrant in entrants:
            self._fill(entrant, "capture", ("kernels",), self.stages)
        self._set_against_roofline(entrants, keep=not (disturbance or plan.warnings))
        for entrant in entrants if self.settings.warm_cache else ():
            self._compile_warm(entrant, plan)
        for entrant in entrants if self.settings.locate else ():
            if entrant.row.status == "wrong":
                entrant.worker.close()
                self.show(entrant.row, "locating the fault")
                search.locate(entrant.row, partial(self._ask_locator, entrant.row, plan))
                self.show(entrant.row, "wrong", done=True)

    def conclude(self) -> None:
        compare_with_eager(list(self.rows.values()))
        compare_with_unquantised(self.rows)
        for label, row in self.rows.items():
            if self.paths[label].forbids_libraries and row.status in RAN:
                confirm_no_library(row)
        for row in self.rows.values():
            for figure in _FIGURES:
                if getattr(row, figure) is None:
                    row.missing.setdefault(figure, f"the row is {row.status}")

    def _inspect(self, entrant: Entrant[RunResult]) -> None:
        self._fill(entrant, "inspect", ("peak_memory_bytes", "kernel_count"))

    def _fill(
        self, entrant: Entrant[RunResult], request: str, figures: Sequence[str], *arguments: Any
    ) -> None:
        row, limit = entrant.row, self.settings.timeout
        try:
            vars(row).update(vars(entrant.worker.ask(request, row, *arguments, timeout=limit)))
        except Failure as failure:
            row.missing |= dict.fromkeys(figures, f"measuring it failed: {failure.reason}")

    def _set_against_roofline(self, entrants: list[Entrant[RunResult]], keep: bool) -> None:
        listed = [entrant for entrant in entrants if entrant.row.kernels]
        try:
            for entrant in listed[:1]:
                roofline = entrant.worker.ask("roofline", keep, timeout=self.settings.timeout)
            for entrant in listed:
                limits.set_against(entrant.row, roofline)
        except Failure as failure:
            for entrant in listed:
                entrant.row.missing["bound_by"] = f"the device was not measured: {failure.reason}"

    def _ask_locator(self, row: RunResult, plan: Plan, method: str, *arguments: Any) -> Any:
        with contextlib.closing(self.spawn(row.path, job=search.JOB).worker) as worker:
            return worker.ask(method, plan, *arguments, timeout=self.settings.timeout)

    def _compile_warm(self, cold: Entrant[RunResult], plan: Plan) -> None:
        row = cold.row
        if not row.compile_s:
            return
        cold.worker.close()
        self.show(row, "compiling again, on a warm cache")
        worker = self.spawn(row.path, cold.folder).worker
        try:
            row.warm_compile_s = worker.ask("compile", plan, timeout=self.settings.timeout)
        except (Failure, CrosspathError) as error:
            row.missing["warm_compile_s"] = str(error)
        worker.close()
        self.show(row, row.status, done=True)


def run_recipes(
    recipes: Sequence[Recipe], settings: Settings, kind: type[RunContest] = RunContest
) -> Run:
    for device in settings.devices:
        choose_paths(settings.paths, device)
    builder = ("crosspath.measure.builder:Builder",)
    return hold_contests(kind.command, kind, recipes, settings, builder)


def compare_with_eager(rows: Sequence[RunResult]) -> None:
    eager = next((row for row in rows if row.path == "eager" and row.latency_ms), None)
    for row in rows:
        if row is eager or row.latency_ms is None:
            continue
        if row.status == "wrong":
            row.missing["versus_eager"] = "a wrong answer is not ranked"
        elif eager is None:
            row.missing["versus_eager"] = "eager was not timed"
        else:
            row.speedup = stats.speedup(row.samples_ms, eager.samples_ms, bool(row.interleaved))
            row.versus_eager = stats.verdict(row.speedup)
            if row.versus_eager == "faster" and row.compile_s:
                saved_ms = row.latency_ms.median * (row.speedup.median - 1)
                row.payback_calls = math.ceil(1000 * row.compile_s / saved_ms)
            else:
                row.missing["payback_calls"] = "it is not faster than eager"


def compare_with_unquantised(rows: Mapping[str, RunResult]) -> None:
    for row in (row for row in rows.values() if row.quantize):
        plain = rows[row.path.removesuffix(f"+{row.quantize}")]
        if row.latency_ms and plain.latency_ms and row.status != "wrong":
            paired = bool(row.interleaved)
            row.speedup_by_quantizing = stats.speedup(row.samples_ms, plain.samples_ms, paired)
        products = [kernel for kernel in row.kernels or () if kernel.low_precision is not None]
        if work := sum(kernel.flops or 0 for kernel in products):
            row.low_precision_share = sum(k.flops or 0 for k in products if k.low_precision) / work


def confirm_no_library(row: RunResult) -> None:
    left = Counter(
        f"{kernel.name} ({', '.join(filter(None, [kernel.library, *kernel.lines[:1]]))})"
        for kernel in row.kernels or ()
        if kernel.kind == "library" and not kernel.part_of
    )
    row.took_effect &= bool(row.kernels) and not left
    if not row.kernels:
        row.warnings.append("the profiler could not confirm that no library kernel ran")
    elif left:
        named = ", ".join(f"{count} × {kernel}" for kernel, count in left.items())
        row.warnings.append(f"the profiler still saw library kernels: {named}")
    else:
        row.notes.append(f"the profiler saw no library kernel in {len(row.kernels)} launches")
