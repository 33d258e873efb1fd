"""The worker behind one row of `run`: compile, verify, time, then look inside."""

import contextlib
import time
from collections.abc import Iterator
from statistics import median

from crosspath.errors import describe
from crosspath.kernel_records import Roofline
from crosspath.measure import memory
from crosspath.measure.bench import Bench
from crosspath.measure.judge import worst_error
from crosspath.measure.plans import Plan
from crosspath.measure.roofline import roofline_of
from crosspath.paths.contract import NotMeasured
from crosspath.ranks.lockstep import agreed
from crosspath.records import RunResult

# Dynamo gives up on a function after 8 compiles, and this many calls bring that out.
_CALLS_TO_SHOW_RECOMPILES = 10
_WARM_UP_ROUND_S = 0.02
_LONGEST_WARM_UP_S = 0.5
_STABLE_WITHIN = 0.03


class Trial(Bench):
    def compile(self, plan: Plan) -> float:
        """Seconds from a loaded model to its first result."""
        self.load(plan)
        self._loaded_bytes = memory.resident_bytes()
        inputs = self.workload.inputs.fresh()
        start = time.perf_counter()
        self.compiled = self.path_module.prepare(self.workload, self.target)
        self._bound = self.compiled.bind(inputs)
        self._first = self.compiled.call(self._bound)
        return time.perf_counter() - start

    def verify(self, plan: Plan, row: RunResult) -> RunResult:
        seconds = self.compile(plan)
        self.enter("run")
        compiled = self.compiled
        row.outputs = self.check(compiled.read(self._first), 1)
        del self._first
        row.outputs += self.check(compiled.read(compiled.call(self._bound)), 2)
        if self.workload.effects.python_state:
            with contextlib.suppress(Exception):  # a model may run out of room, as in eager
                for _ in range(_CALLS_TO_SHOW_RECOMPILES - 2):
                    compiled.call(self._bound)
        facts = compiled.facts()
        row.status, row.reason = self.verdict(row.outputs)
        row.error, row.reference = worst_error(row.outputs), self.reference().name
        if row.error is None:
            row.missing["error"] = "the outputs could not be compared as numbers"
        row.missing["latency_ms"] = "the run was stopped before this row was timed"
        row.compiles = compiled.compiles()
        row.compile_s = seconds if row.compiles else 0.0
        row.notes += facts.notes
        row.warnings += facts.warnings
        row.details, row.took_effect = facts.details, facts.took_effect
        row.graphs, row.breaks = facts.graphs, facts.breaks
        return row

    def warm_up(self) -> None:
        self.settle_on_cores()
        end, previous = time.perf_counter() + _LONGEST_WARM_UP_S, 0.0
        while agreed(time.perf_counter() < end):
            current = median(self.time_round(_WARM_UP_ROUND_S) or [0.0])
            if agreed(abs(current - previous) < _STABLE_WITHIN * current):
                return
            previous = current

    def time_round(self, seconds: float) -> list[float]:
        return self.time_calls(self.workload.inputs, self._bound, seconds)

    def inspect(self, row: RunResult) -> RunResult:
        """Looking changes the program, so this comes after the last round of timing."""
        row.worker_peak_bytes = memory.peak_bytes()
        with _or_missing(row, "peak_memory_bytes"):
            bound = self.ready(self.workload.inputs, self._bound)
            if self.target.on_gpu:
                row.peak_memory_bytes, row.memory_basis = self.compiled.gpu_memory(bound)
            else:
                peak = memory.peak_during(lambda: self.compiled.call(bound))
                row.peak_memory_bytes = max(0, peak - self._loaded_bytes)
                row.memory_basis = "resident memory"
        with _or_missing(row, "kernel_count"):
            kernels = self.compiled.count_kernels(self.ready(self.workload.inputs, self._bound))
            row.kernel_count, row.kernel_unit = kernels.count, kernels.unit
            row.kernel_ms = kernels.milliseconds
        return row

    def capture(self, row: RunResult, stages: bool) -> RunResult:
        with _or_missing(row, "kernels"):
            bound = self.ready(self.workload.inputs, self._bound)
            vars(row).update(vars(self.compiled.kernels(bound, stages)))
        return row

    def roofline(self, keep: bool) -> Roofline:
        return roofline_of(self.target, self.settings.cache, keep)


@contextlib.contextmanager
def _or_missing(row: RunResult, figure: str) -> Iterator[None]:
    try:
        yield
    except NotMeasured as error:
        row.missing[figure] = str(error)
    except Exception as error:
        row.missing[figure] = f"measuring it raised {describe(error)}"
