"""Has models built. One that cannot be is a failed row, unless nothing else is left to show."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from crosspath.base.cases import refuse_unknown_params
from crosspath.base.errors import CrosspathError
from crosspath.engine.jobs import Job, side_by_side
from crosspath.engine.session import Session
from crosspath.runtime.process import START_LIMIT_S
from crosspath.runtime.protocol import Failure, Open, Reply, Request
from crosspath.runtime.requests.building import Build, ListParams, OpenBuilder

# A short --timeout is meant for the compilers; the model still has to be built and checked.
_SHORTEST_LIMIT_S = 60.0


def building_limit(job: Job[Any]) -> float:
    downloads = job.case.recipe.is_from_library
    return max(job.session.settings.timeout, 6 * START_LIMIT_S if downloads else _SHORTEST_LIMIT_S)


def ask_builder(job: Job[Any], request: Request[Reply]) -> Reply:
    try:
        return job.ask(request, building_limit(job))
    except Failure as failure:
        error = CrosspathError(
            f"{job.case.recipe.name} could not be built: {failure.reason}.",
            "Check that it builds in plain Python; --traceback shows more.",
        )
        error.add_note(failure.traceback or "")
        raise error from None


def each_on_its_own(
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

    side_by_side(jobs, first, jobs[0].session.settings.jobs)


def refuse_unused_params(session: Session, jobs: Sequence[Job[Any]]) -> None:
    """Among several models a key need suit only one, which is found out before any is run."""
    settings, models = session.settings, list({j.case.recipe.name: j for j in jobs}.values())
    recipes = [job.case.recipe for job in models]
    sure = {key for r in recipes for key in r.params if r.kind == "block" or key not in r.optional}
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
    refuse_unknown_params(settings.params, known, [recipe.name for recipe in recipes])


def raise_if_nothing_built(jobs: Sequence[Job[Any]]) -> None:
    """One cause behind every row is bad input, and gets one message."""
    errors = [job.error for job in jobs if job.error]
    alike = len({e.cause for e in errors}) == 1 or len({job.row.model for job in jobs}) == 1
    if jobs and len(errors) == len(jobs) and alike:
        raise errors[0]
