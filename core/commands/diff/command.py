"""Pairs the rows of two runs, and compares each pair."""

from typing import Annotated

from crosspath.base.errors import CrosspathError
from crosspath.base.records import DiffResult, Run
from crosspath.commands.diff.pairing import Entry, entries, pair_up
from crosspath.commands.diff.rows import compare_rows
from crosspath.commands.registry import command
from crosspath.engine.flags import Flag
from crosspath.engine.settings import OPTIONS
from crosspath.reports import diff_page, likeness
from crosspath.reports.pages import Page
from crosspath.storage.runs import Source, load_all


@command(
    DiffResult, Page(diff_page.page, ("changes", "change_")), without=tuple(OPTIONS), is_gate=True
)
def diff(
    before: Annotated[Source, Flag("A run's folder or file.", "BEFORE", name="")],
    after: Annotated[Source, Flag("The run to judge against it.", "AFTER", name="")],
) -> Run:
    """What changed between two stored runs?

    Each is a run, or where one or several are stored. `Run.passed` means no regression.
    """
    earlier, later = entries(load_all(before)), entries(load_all(after))
    pairs = pair_up(earlier, later)
    matched = [(old, new) for old, new in pairs if old and new]
    if not matched:
        raise CrosspathError(
            f"the runs have no row in common: the first has {_holds(earlier)}, "
            f"and the second {_holds(later)}.",
            "Give two runs of the same command, models and paths.",
        )
    warnings = [
        text for old, new in matched for text in likeness.differences({"before": old, "after": new})
    ]
    warnings += [
        f"The {name} run was stopped before it finished."
        for name, side in (("first", earlier), ("second", later))
        if not all(entry.run.complete for entry in side)
    ]
    old, new = matched[0]
    environment = {
        "before": old.run.environment,
        "after": new.run.environment,
        "warnings": list(dict.fromkeys(warnings)),
    }
    results = [compare_rows(old, new) for old, new in pairs]
    return Run(command="diff", complete=True, environment=environment, results=results)


def _holds(side: list[Entry]) -> str:
    named = list(dict.fromkeys(f"`{e.run.command}` of {e.row.model} on {e.row.path}" for e in side))
    return ", ".join(named[:3]) + (" and more" if named[3:] else "") or "none"
