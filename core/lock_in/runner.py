"""Gathers the evidence: a run of each path, each route out of PyTorch, and two chips' kernels."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import fields, replace

from crosspath.errors import CrosspathError
from crosspath.listing.runner import generate_kernels
from crosspath.lock_in.answers import TRITON_ONLY, Evidence
from crosspath.measure.plans import Plan
from crosspath.measure.runner import RunContest, run_recipes
from crosspath.models.workload.recipe import Recipe
from crosspath.paths.registry import PathInfo, choose_paths, with_quantised
from crosspath.records import PortabilityResult, Result, Run, RunResult
from crosspath.session import open_session
from crosspath.settings import Settings
from crosspath.workers.messages import Failure

_CHIPS = ("sm_90", "gfx942")
_ROUTES = ("onnx", "stablehlo", "tpu")
_EXITS = "crosspath.lock_in.exits:Exits"


class PortabilityContest(RunContest):
    def choose(self, device: str) -> dict[str, PathInfo]:
        usual = [*choose_paths((), "cpu"), *([TRITON_ONLY] if device != "cpu" else [])]
        paths = choose_paths(self.settings.paths or usual, device)
        return with_quantised(paths, self.settings.quantize)

    def hold(self, plan: Plan, budget: int) -> None:
        super().hold(plan, budget)
        row = next(iter(self.rows.values()))
        self.session.progress.show(self.title, "exporting to ONNX and StableHLO")
        try:
            if plan.failure:
                raise plan.failure
            with contextlib.closing(self.spawn(row.path, job=_EXITS).worker) as worker:
                routes = worker.ask("try_routes", plan, timeout=self.settings.timeout)
        except (Failure, CrosspathError) as error:
            routes = dict.fromkeys(_ROUTES, (None, str(error)))
        row.details["routes"] = routes
        self.session.progress.clear()


def assess(recipes: Sequence[Recipe], settings: Settings) -> Run:
    with open_session("portability", settings) as session:
        unsaved = replace(settings, out=None)
        session.run.results = conclude(
            run_recipes(recipes, unsaved, PortabilityContest), recipes, unsaved
        )
    return session.run


def conclude(run: Run, recipes: Sequence[Recipe], settings: Settings) -> list[PortabilityResult]:
    """`run` is from a PortabilityContest."""
    plain = replace(settings, paths=(), quantize=None, ranks=1, out=None)
    generated = generate_kernels(recipes, _CHIPS, plain, stages=False).results
    groups: dict[tuple[str, str], list[RunResult]] = {}
    for row in run.results:
        groups.setdefault((row.model, row.device), []).append(row)
    return [
        _result(rows, [g for g in generated if g.model == model], settings)
        for (model, _), rows in groups.items()
    ]


def _result(
    rows: list[RunResult], generated: list[RunResult], settings: Settings
) -> PortabilityResult:
    first = rows[0]
    key = {field.name: getattr(first, field.name) for field in fields(Result)}
    result = replace(PortabilityResult(**key), path="portability", notes=[], missing={})
    if any(row.status != "not_run" for row in rows[1:]):
        result.status, result.reason, result.stage = "ok", None, None
    routes = first.details.pop("routes")
    result.answers = Evidence(rows, generated, routes, command_for_gpu(first, settings)).answers()
    result.rows = [replace(row, files={}) for row in (*rows, *generated)]
    return result


def command_for_gpu(row: Result, settings: Settings) -> str:
    """The same question about the same workload."""
    own = replace(settings, dtype=row.dtype, params=row.params)
    if not row.model.startswith("hf:"):
        own = replace(own, random_weights=False, trust_remote_code=False)
    command = ["crosspath", "portability", row.model, "--device", "cuda"]
    return shlex.join([*command, *own.workload_flags()])
