"""`diff`: what changed between two stored runs. Nothing here imports torch."""

from crosspath.differences.pairing import Entry, entries, pair_up
from crosspath.differences.rows import compare_rows
from crosspath.errors import CrosspathError
from crosspath.records import Run
from crosspath.reports import likeness
from crosspath.store import Source, load_all


def diff(before: Source, after: Source) -> Run:
    """Each is a run, or where one or several are stored. `Run.passed` means no regression."""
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
