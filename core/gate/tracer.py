"""The worker behind one row of `breaks` or `check`."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from crosspath.capture.compile_options import CompileOptions
from crosspath.capture.tracing import Tracing
from crosspath.measure import precision
from crosspath.measure.builder import check_settings, describe_model, quantise_as_asked
from crosspath.measure.effects import find_effects
from crosspath.measure.plans import Model
from crosspath.models.workload.making import Maker
from crosspath.models.workload.recipe import Recipe
from crosspath.models.workload.snapshot import cast
from crosspath.models.workload.training import mark_inputs
from crosspath.models.workload.workload import Inputs
from crosspath.paths.contract import Target
from crosspath.records import BreaksResult, CheckResult
from crosspath.settings import Settings
from crosspath.workers.messages import StageListener, reason_for


class Tracer:
    def __init__(
        self, enter: StageListener, recipe: Recipe, device: str, settings: Settings
    ) -> None:
        self._enter, self._recipe, self._device, self._settings = enter, recipe, device, settings

    def build(self, with_calls: bool) -> Model:
        settings = self._settings
        check_settings(settings)
        maker = Maker(self._recipe, settings.seed)
        self._workload = workload = maker.make(self._device)
        if with_calls and not workload.calls:
            workload.calls = maker.listed_calls()
        for call in workload.calls if workload.train else ():
            mark_inputs(workload.module, call.tensors())
        dtype = precision.storage_dtype(settings.dtype, settings.autocast)
        cast(workload, dtype, self._device)
        model = describe_model(maker, workload, settings)
        quantise_as_asked(workload, model, settings)
        device = precision.configure_torch(self._device, model.dtype)
        self._target = Target(device, model.dtype, settings.autocast, settings.threads)
        self._options = CompileOptions(settings.compile_options)
        return model

    def find_breaks(self, row: BreaksResult) -> BreaksResult:
        inputs = self._workload.inputs.fresh()
        with self._options.applied(), Tracing(count_ops=True) as tracing:
            self._call(self._compile("eager"), inputs)
        _record(row, tracing)
        if row.breaks:
            sites = {(tracing.files[found.file], found.line): found for found in row.breaks}
            hits = self._count_hits(set(sites))
            row.breaks = [replace(found, hits=hits[site] or None) for site, found in sites.items()]
        return row

    def check(self, row: CheckResult, root: Path, gates: tuple[str, ...]) -> CheckResult:
        workload = self._workload
        # Some recompiles come from guards that only Inductor adds.
        real = bool(workload.calls) or "kernels" in gates
        row.path = "inductor" if real else "dynamo"
        compiled = self._compile("inductor" if real else "eager")
        *calls, example = (inputs.fresh() for inputs in (*workload.calls, workload.inputs))
        with self._options.applied():
            with Tracing(root, count_ops=True) as tracing:
                for inputs in calls:
                    self._call(compiled, inputs)
                if workload.calls:
                    row.compiles, row.guards = tracing.graphs, tracing.recompiles
                if self._recipe.kind != "live" or not workload.calls:
                    self._call(compiled, example)
            _record(row, tracing)
            if "kernels" in gates:
                from crosspath.paths.inductor import count_kernels

                counted = count_kernels(lambda: self._call(compiled, example), self._target)
                row.kernel_count = counted.count
        if "export" in gates:
            row.export_failure = self._why_export_fails()
            row.exports = row.export_failure is None
        return row

    def _compile(self, backend: str) -> Callable[..., Any]:
        self._enter("compile")
        return self._options.compile(self._workload.module, backend)

    def _call(self, function: Callable[..., Any], inputs: Inputs) -> None:
        self._workload.step(function, inputs, self._target.mixed_precision())

    def _count_hits(self, sites: set[tuple[str, int]]) -> Counter[tuple[str, int]]:
        """How often one eager call reaches each line. Dynamo's count follows its cache instead."""
        files = {file for file, _ in sites}
        # A statement over several lines comes back to a line, each time at another instruction.
        arrivals = Counter[tuple[str, int, int]]()

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line" and (site := (frame.f_code.co_filename, frame.f_lineno)) in sites:
                arrivals[*site, frame.f_lasti] += 1
            return trace if frame.f_code.co_filename in files else None

        sys.settrace(trace)
        try:
            self._call(self._workload.module, self._workload.inputs.fresh())
        except Exception:
            arrivals.clear()  # a model with state may refuse a second call
        finally:
            sys.settrace(None)
        hits = Counter[tuple[str, int]]()
        for (file, line, _), count in arrivals.items():
            hits[file, line] = max(hits[file, line], count)
        return hits

    def _why_export_fails(self) -> str | None:
        from crosspath.paths.exported import export

        workload = self._workload
        self._enter("export")
        try:
            calls = [workload.inputs.fresh()] * 2
            workload.effects = find_effects(
                workload, calls, lambda i: self._call(workload.module, i)
            )
            export(workload, workload.inputs, self._target)
        except Exception as error:
            return reason_for(error)
        return None


def _record(row: BreaksResult, tracing: Tracing) -> None:
    row.status, row.reason = "ok", None
    row.graphs, row.breaks = tracing.graphs, tracing.breaks()
    row.ops_outside_graphs, row.ops = tracing.op_counts()
    row.uncompiled_share = row.ops_outside_graphs / row.ops if row.ops else 0.0
    row.uncompiled, row.at_recompile_limit = tracing.uncompiled(), tracing.limited_functions()
    if limit := tracing.limit_warning():
        row.warnings.append(limit)
    if not row.graphs:
        row.warnings.append("nothing was compiled")
