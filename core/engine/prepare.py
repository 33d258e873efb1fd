"""Builds a model, saves its snapshot and works out its references, for every command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.engine.jobs import Job, compile_parallel, fill, make_jobs
from crosspath.engine.model_specs import with_params
from crosspath.engine.options import Settings
from crosspath.engine.path_registry import known_paths
from crosspath.engine.session import Session
from crosspath.records.artifacts import Artifacts, ModelInfo, ModelTraits
from crosspath.records.case import Case, ModelSpec, refuse_unknown_params
from crosspath.records.path_info import EAGER
from crosspath.records.row import Result
from crosspath.runtime.process import START_LIMIT_S
from crosspath.runtime.protocol import Failure, Open, Reply, Request
from crosspath.runtime.requests import (
    Build,
    FindTraits,
    ListParams,
    MakeExampleReference,
    MakeQuantizedReference,
    MakeReference,
    OpenBuilder,
)

Steps = Sequence[Mapping[str, Any]]

# A short --timeout is meant for the compilers; the model still has to be built and checked.
_SHORTEST_LIMIT_S = 60.0


@dataclass
class PreparedModel:
    model: ModelInfo
    # By device and quantization scheme. A failure says why eager gave no reference there.
    plans: dict[tuple[str, str | None], Artifacts | Failure] = field(default_factory=dict)

    def give_to(self, job: Job[Any]) -> None:
        """Gives the job its plan, or else an error."""
        artifacts = self.plans[job.case.device, job.case.quantize]
        if isinstance(artifacts, Artifacts):
            job.take(artifacts)
            return
        job.describe(self.model)
        job.error = _error_for(job.case, artifacts)
        if job.case.path.is_eager or artifacts.status == "unsupported":
            fill(job.row, artifacts.result())
        else:
            job.row.reason = f"eager gave nothing to compare with: {artifacts.reason}"


def start_builder(job: Job[Any]) -> Job[Any]:
    spec = job.case.revision.spec if job.case.revision else job.case.spec
    builder = Job(job.session, replace(job.case, spec=spec, quantize=None), job.row)
    builder.start(OpenBuilder(builder.case))
    return builder


def prepare_model(
    builder: Job[Any],
    cases: Sequence[Case],
    folder: Path,
    sweep: list[dict[str, Any]] | None = None,
    traits: FindTraits | None = None,
) -> PreparedModel:
    """With `survey`, a plan is the example's, and has a second reference for all the calls.

    Raises CrosspathError if the model cannot be built.
    """
    session = builder.session
    build = Build(
        session.settings.device, folder / "snapshot", with_calls=bool(traits), sweep=sweep
    )
    try:
        prepared = PreparedModel(ask_builder(builder, build))
        found_traits = ask_builder(builder, traits) if traits else None
        for number, device in enumerate(dict.fromkeys(case.device for case in cases)):
            if builder.worker is None:  # the last device was the end of it
                builder.start(OpenBuilder(builder.case))
                ask_builder(builder, build)
            session.progress.show(f"{builder.row.model} on {device}", "computing the reference")
            schemes = {case.quantize for case in cases if case.device == device}
            plans: Mapping[str | None, Artifacts | Failure]
            try:
                plans = _references(builder, device, schemes, folder / f"{number}.pt", found_traits)
            except Failure as failure:
                builder.close()
                plans = dict.fromkeys(schemes, failure)
            prepared.plans |= {(device, scheme): artifacts for scheme, artifacts in plans.items()}
    finally:
        builder.close()
    return prepared


def _references(
    builder: Job[Any], device: str, schemes: set[str | None], file: Path, traits: ModelTraits | None
) -> dict[str | None, Artifacts]:
    limit = building_limit(builder)
    plain = builder.ask((MakeExampleReference if traits else MakeReference)(device, file), limit)
    if traits:
        plain.traits = traits
        if traits.labels:
            plain.calls = file.with_suffix(".calls")
            builder.ask(MakeReference(device, plain.calls), limit)
    return {
        scheme: builder.ask(MakeQuantizedReference(device, scheme, plain), limit)
        if scheme
        else plain
        for scheme in schemes
    }


def no_reference(case: Case, reason: str, traceback: str | None) -> CrosspathError:
    error = CrosspathError(
        f"{case.spec.name} does not run in eager PyTorch on {case.device}, so there is "
        f"nothing to compare: {reason}",
        "Check the inputs against forward(); --traceback shows the whole stack.",
    )
    error.add_note(traceback or "")
    return error


def _error_for(case: Case, failure: Failure) -> CrosspathError:
    if failure.status == "unsupported":
        return CrosspathError(f"{failure.reason}.")
    return no_reference(case, failure.reason, failure.traceback)


def one_model(models: Any, settings: Settings, steps: Steps, command: str) -> ModelSpec:
    spec, *more = settings.specs(models)
    if more or settings.device[1:]:
        raise CrosspathError(
            f"{command} takes one model on one device.", "Run it once for each of them."
        )
    if spec.sizes is not None:
        for step in steps:
            refuse_unknown_params(step, spec.sizes, [spec.name])
            with_params(spec, step)
    return spec


def prepare_with_calls(session: Session, spec: ModelSpec, steps: Steps, infer: bool) -> Artifacts:
    """For `tune` and `export`, which have one model, and no use for one that eager refuses."""
    (device,) = session.settings.device
    case, title = session.settings.case(spec, known_paths()[EAGER], device), spec.name
    session.progress.show(f"{title} on {device}", "building")
    builder = start_builder(*make_jobs(session, [case], Result))
    sweep = [dict(step) for step in steps] or None
    prepared = prepare_model(builder, [case], session.pool.new_folder(), sweep, FindTraits(infer))
    (artifacts,) = prepared.plans.values()
    if isinstance(artifacts, Failure):
        raise _error_for(case, artifacts)
    for each in artifacts.notices:
        if each.code == "eager-raises":
            raise no_reference(case, each.figures["error"], None)
    session.progress.show(f"{title} on {device}", "built", done=True)
    return artifacts


def building_limit(job: Job[Any]) -> float:
    downloads = job.case.spec.is_from_library
    return max(job.session.settings.timeout, 6 * START_LIMIT_S if downloads else _SHORTEST_LIMIT_S)


def ask_builder(job: Job[Any], request: Request[Reply]) -> Reply:
    try:
        return job.ask(request, building_limit(job))
    except Failure as failure:
        error = CrosspathError(
            f"{job.case.spec.name} could not be built: {failure.reason}.",
            "Check that it builds in plain Python; --traceback shows more.",
        )
        error.add_note(failure.traceback or "")
        raise error from None


def run_isolated(
    jobs: Sequence[Job[Any]], opening: type[Open], build: Build, then: Callable[[Job[Any]], None]
) -> None:
    """For cases that are not compared: each builds its model itself, and has one pass."""

    def first(job: Job[Any]) -> None:
        job.show("building")
        job.start(opening(job.case))
        try:
            job.describe(ask_builder(job, build))
        except CrosspathError as error:
            job.not_built(error)
        else:
            then(job)
        job.close()

    compile_parallel(jobs, first, jobs[0].session.settings.jobs)


def refuse_unused_params(session: Session, jobs: Sequence[Job[Any]]) -> None:
    """Among several models a key need suit only one, which is found out before any is run."""
    settings, models = session.settings, list({j.case.spec.name: j for j in jobs}.values())
    specs = [job.case.spec for job in models]
    sure = {key for r in specs for key in r.params if r.kind == "block" or key not in r.optional}
    # The model that takes a key may be in another shard.
    if settings.shard or sure >= settings.params.keys():
        return

    def keys_of(job: Job[Any]) -> tuple[list[str], list[str]]:
        asker = replace(job)
        asker.start(OpenBuilder(job.case))
        try:
            return ask_builder(asker, ListParams())
        except CrosspathError:  # its row will say why; it may be the one that takes the key
            return list(settings.params), []
        finally:
            asker.close()

    listed = session.pool.each(keys_of, models, settings.jobs)
    known = [key for taken, sizes in listed for key in (*taken, *sizes)]
    refuse_unknown_params(settings.params, known, [spec.name for spec in specs])


def raise_if_nothing_built(jobs: Sequence[Job[Any]]) -> None:
    """One cause behind every row is bad input, and gets one message."""
    errors = [job.error for job in jobs if job.error]
    alike = len({e.cause for e in errors}) == 1 or len({job.row.model for job in jobs}) == 1
    if jobs and len(errors) == len(jobs) and alike:
        raise errors[0]
