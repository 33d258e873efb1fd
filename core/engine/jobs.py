"""A job is a case on its way to a row. This is where workers start, and where rows are filled."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import Notice, notice
from crosspath.engine.options import Settings
from crosspath.engine.path_registry import known_paths
from crosspath.engine.session import Session
from crosspath.records.artifacts import Artifacts, ModelInfo
from crosspath.records.case import Case, ModelSpec, ModelTransforms
from crosspath.records.path_info import EAGER, PathInfo
from crosspath.records.row import (
    Key,
    PassResult,
    Records,
    Result,
    records_of,
    status_of,
)
from crosspath.reports import notices
from crosspath.runtime.process import Worker
from crosspath.runtime.protocol import Failure, Open, Reply, Request
from crosspath.runtime.requests import OpenCase, OpenRankGroup

Row = TypeVar("Row", bound=Result)
_ACTIVITIES = {
    "build": "loading",
    "export": "exporting",
    "lowering": "lowering to JAX",
    "compile": "compiling",
    "run": "verifying",
}


def make_cases(
    specs: Sequence[ModelSpec], settings: Settings, paths_on: Callable[[str], list[PathInfo]]
) -> list[Case]:
    """One a path, and with --quantize, each followed by itself on the quantized model."""
    cases, seen = [], Counter[Case]()
    for spec, device in ((r, device) for r in specs for device in settings.device):
        for case in (settings.case(spec, path, device) for path in paths_on(device)):
            seen[case] += 1
            schemes = dict.fromkeys([None, settings.quantize])
            cases += [replace(case, quantize=scheme, repeat=seen[case]) for scheme in schemes]
    refuse_unused_compile_options(settings, [case.path for case in cases])
    return cases


def refuse_unused_compile_options(settings: Settings, paths: Iterable[PathInfo]) -> None:
    if settings.compile_options and all(path.takes_compile_options is False for path in paths):
        raise CrosspathError(
            "--compile-option is for torch.compile, which none of these paths uses.",
            "Leave it out, or add inductor to --paths.",
        )


def fill(row: Result, found: PassResult[*Records]) -> None:
    """Each record takes the place of the row's own of its type."""
    places: dict[type, str] = {kind: name for name, kind in records_of(type(row)).items()}
    for record in found.records:
        setattr(row, places[type(record)], record)
    if found.status:
        vars(row).update(vars(found.status))
    row.missing |= found.missing
    note(row, *found.notices)


def note(row: Result, *found: Notice) -> None:
    for each in found:
        row.notices.append(each)
        if each.code not in notices.FACTS:
            sentences = row.warnings if each.code in notices.WARNINGS else row.notes
            sentences.append(notices.sentence(each))


@dataclass(eq=False)
class Job(Generic[Row]):
    session: Session
    case: Case
    row: Row
    # What the worker is to load, in a comparison.
    artifacts: Artifacts = field(init=False, repr=False)
    worker: Worker | None = None
    # The worker's caches.
    folder: Path | None = None
    # Set if the model could not be built, or does not run in eager.
    error: CrosspathError | None = None
    overlapped: bool = False

    @property
    def calls(self) -> Path | None:
        """What the calls that it has to take should give.

        Those of our own making are there to open a graph's axes. Other paths recompile.
        """
        return (
            self.artifacts.calls
            if self.case.path.uses_torch_export or not self.artifacts.traits.is_inferred
            else None
        )

    @property
    def is_plain_eager(self) -> bool:
        return self.case.path.is_eager and self.case.transforms == ModelTransforms()

    def spare(self, **changes: Any) -> "Job[Row]":
        """The same with these changes to its case, and a row of its own that no run holds."""
        key = {field.name: getattr(self.row, field.name) for field in fields(Key)}
        case = replace(self.case, artifact_dir=None, **changes)
        spare = Job(self.session, case, type(self.row)(**key))
        spare.artifacts = self.artifacts
        return spare

    def eager_among(self, alive: Iterable["Job[Any]"]) -> "Job[Any]":
        """Eager's own job, whose worker has this model loaded, or else a spare."""
        eagers = (job for job in alive if job.artifacts is self.artifacts and job.is_plain_eager)
        return next(eagers, None) or self.in_eager()

    def in_eager(self, **changes: Any) -> "Job[Row]":
        """A spare that runs the model as it was written, in one process."""
        plain = {"transforms": ModelTransforms(), "ranks": 1, "dynamic_dims": False}
        return self.spare(**{"path": known_paths()[EAGER]} | plain | changes)

    def __enter__(self) -> Self:
        if self.worker is None:
            self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, opening: Open | None = None, keep_caches: bool = False) -> None:
        """A new worker, by default one that loads the case."""
        self.close()
        in_processes = self.case.ranks > 1 and self.case.path.ranks == "processes"
        opening = opening or (OpenRankGroup if in_processes else OpenCase)(self.case)
        self.folder = self.folder if keep_caches else self.session.pool.new_folder()
        self.worker = self.session.pool.spawn(opening, self.folder)

    def ask(self, request: Request[Reply], timeout: float | None = None) -> Reply:
        assert self.worker
        try:
            return self.worker.ask(request, timeout or self.session.settings.timeout)
        except Failure:
            self.session.pool.raise_if_stopped()
            raise

    def close(self) -> None:
        if self.worker:
            self.worker.close()
            self.worker = None

    def drop(self, failure: Failure) -> None:
        self.close()
        fill(self.row, failure.result())
        self.show(self.row.status, done=True)

    def show(self, activity: str, done: bool = False) -> None:
        title = f"{self.row.model} on {self.row.device}, {self.row.path}"
        title += f" {self.case.revision.label}" if self.case.revision else ""
        self.session.progress.show(title, activity, done)

    def describe(self, model: ModelInfo) -> None:
        """Fills in the part of the row's key that the model decides."""
        row = self.row
        row.params, row.dtype, row.mode = model.params, model.dtype, model.mode
        row.fingerprint, row.input_shapes = model.fingerprint, model.input_shapes
        note(row, *model.notices)

    def take(self, artifacts: Artifacts) -> None:
        self.artifacts = artifacts
        self.describe(artifacts.model)
        if artifacts.autocast and not self.case.autocast:  # in the model's own code
            self.row.dtype, self.row.autocast = artifacts.autocast, True
        note(self.row, *artifacts.notices)
        if self.calls:
            axes = artifacts.traits.dynamic_axes
            self.case = replace(
                self.case, dynamic_dims=bool(axes) and self.case.path.uses_torch_export
            )
            if artifacts.traits.is_inferred:
                note(self.row, notice("inferred-axes", axes=axes))
        if artifacts.gpu_name:  # only a worker knows which of the machine's GPUs a device is
            used = self.session.run.environment["hardware"].setdefault("used", {})
            used[self.case.device] = artifacts.gpu_name

    def not_built(self, error: CrosspathError) -> None:
        self.error, trace = error, "\n".join(getattr(error, "__notes__", ())) or None
        failed = replace(status_of("failed", error.cause.rstrip("."), "build"), traceback=trace)
        fill(self.row, PassResult(status=failed, notices=[notice("not-built")]))


def make_jobs(session: Session, cases: Iterable[Case], kind: type[Row]) -> list[Job[Row]]:
    jobs = []
    for case in cases:
        path = case.path
        row = kind(
            model=case.spec.name, path=case.label, device=case.device, dtype=case.dtype or ""
        )
        row.compiler, row.autocast, row.train = path.compiler, case.autocast, case.spec.train
        row.quantize, row.ranks, row.submodule = case.quantize, case.ranks, case.spec.submodule
        if (decoding := case.spec.decoding) and decoding.generates:
            prompts = repr((decoding.prompts, decoding.chat)).encode()
            row.new_tokens = decoding.new_tokens
            row.prompt_digest = hashlib.sha256(prompts).hexdigest()[:8]
        row.options = (case.compile_options if path.takes_compile_options else {}) | path.options
        jobs.append(Job(session, case, row))
    return jobs


def compile_parallel(
    jobs: Sequence[Job[Any]], first: Callable[[Job[Any]], None], at_once: int
) -> None:
    """Takes each job through its first pass. A worker's failure costs that job's row alone."""
    busy, lock = set[Job[Any]](), threading.Lock()

    def run(job: Job[Any]) -> None:
        with lock:
            busy.add(job)
            for other in busy:
                other.overlapped |= len(busy) > 1
        try:
            first(job)
            job.show(job.row.status, done=True)
        except Failure as failure:
            job.drop(failure)
        with lock:
            busy.remove(job)
        if not job.error:
            job.session.save()

    if jobs:
        jobs[0].session.pool.each(run, jobs, at_once)


def compile_with(job: Job[Any], request: Request[Any]) -> None:
    """For a first pass: makes a request that compiles, and shows each stage that it reaches."""
    if job.worker is None:
        job.start()
    assert job.worker
    job.show(_ACTIVITIES[job.worker.stage])
    try:
        fill(
            job.row,
            job.worker.ask(
                request, job.session.settings.timeout, lambda stage: job.show(_ACTIVITIES[stage])
            ),
        )
    except CrosspathError as error:  # the spec worked once, and not this time
        raise Failure("failed", job.worker.stage, error.cause) from error
    finally:
        job.session.pool.raise_if_stopped()
