"""`breaks`: traces many models at once, each in a worker of its own."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from crosspath.commands.breaks.advice import try_fixes
from crosspath.commands.breaks.records import BreaksResult, FindBreaks, OpenTracer
from crosspath.engine.command import Models, command
from crosspath.engine.flags import Flag
from crosspath.engine.jobs import Job, Row, fill, make_jobs
from crosspath.engine.options import COMPILING, DEVICE, MODEL, SAVING, read_options
from crosspath.engine.prepare import raise_if_nothing_built, refuse_unused_params, run_isolated
from crosspath.engine.session import Session, open_session
from crosspath.records.case import ModelSpec
from crosspath.records.path_info import PathInfo
from crosspath.records.run import Run
from crosspath.runtime.requests import Build

TRACING_OPTIONS = (
    DEVICE.plus("autocast", "quantize"),
    COMPILING.plus("compile_options"),
    SAVING.plus("shard"),
)
_DYNAMO = PathInfo(
    "dynamo", "", "traces, and compiles no kernel", "dynamo", takes_compile_options=True
)


@command(MODEL.plus("inputs", "submodule", "train"), *TRACING_OPTIONS, stores=lambda _: False)
def breaks(
    models: Models,
    *,
    no_retrace: Annotated[bool, Flag("Do not try the fixes that need no edit.")] = False,
    **options: Any,
) -> Run:
    """Where does torch.compile break the graph, and why?

    Traces each model with Dynamo, tries the fixes that need no edit, and compiles no kernel.
    """
    settings = read_options(options)
    specs = settings.specs(models)

    def find(job: Job[BreaksResult]) -> None:
        fill(job.row, job.ask(FindBreaks()))
        if job.row.trace.breaks and not no_retrace:
            try_fixes(job)

    with open_session("breaks", settings) as session:
        trace(session, specs, BreaksResult, find)
    return session.run


def trace(
    session: Session,
    specs: Sequence[ModelSpec],
    kind: type[Row],
    then: Callable[[Job[Row]], None],
) -> list[Job[Row]]:
    """Fills the run with a row for each model on each device."""
    settings = session.settings
    cases = (settings.case(r, _DYNAMO, device) for r in specs for device in settings.device)
    jobs = make_jobs(session, cases, kind)
    session.run.results = [job.row for job in jobs]
    refuse_unused_params(session, jobs)
    run_isolated(jobs, OpenTracer, Build(settings.device, with_calls=True), then)
    raise_if_nothing_built(jobs)
    for row in (job.row for job in jobs if job.row.status != "ok"):
        row.missing = dict.fromkeys(("graphs", "breaks"), "tracing did not finish")
    return jobs
