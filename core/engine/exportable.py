"""The pass that says what can still be exported of a model that export refuses."""

import shlex
from dataclasses import replace

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.base.records import RAN, RunResult
from crosspath.engine.comparison import Comparison
from crosspath.engine.jobs import note
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests.exportable import FindExportable


def find_exportable(comparison: Comparison[RunResult]) -> None:
    refused = [
        job
        for job in comparison.jobs
        if job.row.stage == "export" and job.row.status not in RAN
        if job.case.ranks == 1 and not (job.case.origin or job.case.quantize or job.row.train)
    ]
    if not refused or refused[0].row.notice("eager-raises") or refused[0].case.recipe.decoding:
        return
    first, settings = refused[0], comparison.session.settings
    comparison.show("looking for parts that export")
    eagers = (j for j in comparison.alive if j.plan is first.plan and j.row.compiler == "eager")
    spare = first.in_eager()
    if (asked := next(eagers, spare)) is spare:
        spare.start()
    try:
        answer = asked.ask(FindExportable(first.plan))
    except (Failure, CrosspathError) as error:
        answer = None
        asked.close()
        for job in refused:
            job.row.missing["exportable"] = f"looking for parts that export stopped: {error}"
    spare.close()
    if answer is None or not answer[0]:
        return
    outer = f"{settings.submodule}." if settings.submodule else ""
    shares, complete = {outer + name: share for name, share in answer[0].items()}, answer[1]
    flags = replace(settings, submodule=next(iter(shares))).workload_flags()
    command = shlex.join(["crosspath", "run", first.row.model, *flags])
    if first.case.recipe.kind == "live":
        command = f"submodule={next(iter(shares))!r}"
    for job in refused:
        note(job.row, notice("exportable", shares=shares, complete=complete, command=command))
