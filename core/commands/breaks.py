"""`breaks`: traces many models at once, each in a worker of its own."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from crosspath.base.cases import PathInfo, Recipe
from crosspath.base.records import BreaksResult, Run, SettingTrial
from crosspath.commands.registry import FOR_COMPARING, Models, command
from crosspath.engine.building import each_on_its_own, raise_if_nothing_built, refuse_unused_params
from crosspath.engine.flags import Flag
from crosspath.engine.jobs import Job, Row, fill, make_jobs
from crosspath.engine.session import Session, open_session
from crosspath.engine.settings import read_options
from crosspath.reports import breaks_page
from crosspath.reports.pages import Page
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests.building import Build
from crosspath.runtime.requests.tracing import FindBreaks, OpenTracer, TrySettings

_DYNAMO = PathInfo(
    "dynamo", "", "traces, and compiles no kernel", "dynamo", takes_compile_options=True
)


@command(BreaksResult, Page(breaks_page.page), without=FOR_COMPARING, stores=lambda _: False)
def breaks(
    models: Models,
    *,
    no_retrace: Annotated[bool, Flag("Do not try the settings that may remove a break.")] = False,
    **options: Any,
) -> Run:
    """Where does torch.compile break the graph, and why?

    Traces one call of each model with Dynamo, and compiles no kernel.
    """
    settings = read_options(options)
    recipes = settings.recipes(models)

    def find(job: Job[BreaksResult]) -> None:
        fill(job.row, job.ask(FindBreaks()))
        if not no_retrace:
            _try_settings(job)

    with open_session("breaks", settings) as session:
        trace(session, recipes, BreaksResult, find)
    return session.run


def _try_settings(job: Job[BreaksResult]) -> None:
    """Each alone, and then all together, since one line can need two."""
    causes = [cause for found in job.row.breaks or () for cause in (found, *found.also)]
    settings = tuple(dict.fromkeys(cause.setting for cause in causes if cause.setting))  # type: ignore[attr-defined]
    for chosen in dict.fromkeys(filter(None, [*zip(settings), settings])):
        job.show("trying a setting")
        try:
            job.row.settings_tried.append(job.ask(TrySettings(chosen)))
        except Failure as failure:  # the worker is gone, but the breaks are known
            job.row.settings_tried.append(SettingTrial([*chosen], [], None, failure=failure.reason))
            return


def trace(
    session: Session,
    recipes: Sequence[Recipe],
    kind: type[Row],
    then: Callable[[Job[Row]], None],
    with_calls: bool = False,
) -> list[Job[Row]]:
    """Fills the run with a row for each model on each device."""
    settings = session.settings
    cases = (settings.case(r, _DYNAMO, device) for r in recipes for device in settings.device)
    jobs = make_jobs(session, cases, kind)
    session.run.results = [job.row for job in jobs]
    refuse_unused_params(session, jobs)
    each_on_its_own(jobs, OpenTracer, Build(settings.device, with_calls=with_calls), then)
    raise_if_nothing_built(jobs)
    for row in (job.row for job in jobs if job.row.status != "ok"):
        row.missing = dict.fromkeys(("graphs", "breaks"), "tracing did not finish")
    return jobs
