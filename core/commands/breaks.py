"""`breaks`: traces many models at once, each in a worker of its own."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from crosspath.base.break_records import SettingTrial
from crosspath.base.cases import PathInfo, Recipe
from crosspath.base.records import BreaksResult, Run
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
from crosspath.runtime.requests.tracing import FindBreaks, OpenTracer, TrySettings, TrySubmodules

_DYNAMO = PathInfo(
    "dynamo", "", "traces, and compiles no kernel", "dynamo", takes_compile_options=True
)


@command(BreaksResult, Page(breaks_page.page), without=FOR_COMPARING, stores=lambda _: False)
def breaks(
    models: Models,
    *,
    no_retrace: Annotated[bool, Flag("Do not try the fixes that need no edit.")] = False,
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
            _try_fixes(job)

    with open_session("breaks", settings) as session:
        trace(session, recipes, BreaksResult, find)
    return session.run


def _try_fixes(job: Job[BreaksResult]) -> None:
    """Each setting alone, and then all together, since one line can need two."""
    found = job.row.breaks or []
    advised = [each.setting for each in found] + [c.setting for each in found for c in each.also]
    settings = tuple(dict.fromkeys(filter(None, advised)))
    choices = dict.fromkeys(filter(None, [*zip(settings), settings]))
    requests: list[Any] = [*map(TrySettings, choices)]
    requests += [TrySubmodules()] * any(b.library and b.kind != "optimiser" for b in found)
    for request in requests:
        job.show("trying a fix")
        try:
            job.row.settings_tried += filter(None, [job.ask(request)])
        except Failure as failure:  # the worker is gone, but the breaks are known
            tried = list(getattr(request, "settings", ()))
            job.row.settings_tried.append(SettingTrial(tried, [], None, failure=failure.reason))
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
