"""Pairs the rows of two runs, and compares each pair."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Annotated

from crosspath.analysis import comparability
from crosspath.analysis.comparability import RowInRun
from crosspath.base.errors import CrosspathError
from crosspath.commands.diff.rows import compare_rows
from crosspath.engine.command import command
from crosspath.engine.flags import Flag
from crosspath.records.run import Run
from crosspath.storage.runs import Source, load_all

_SAME_QUESTION = {"kernels": "run", "fusion": "run", "check": "breaks"}


@command(is_gate=True)
def diff(
    before: Annotated[Source, Flag("A run's folder or file.", "BEFORE", name="")],
    after: Annotated[Source, Flag("The run to judge against it.", "AFTER", name="")],
) -> Run:
    """What changed between two stored runs?

    Each is a run, or where one or several are stored. `Run.passed` means no regression.
    """
    earlier, later = _rows_of(load_all(before)), _rows_of(load_all(after))
    pairs = _pair_up(earlier, later)
    matched = [(old, new) for old, new in pairs if old and new]
    if not matched:
        raise CrosspathError(
            f"the runs have no row in common: the first has {_holds(earlier)}, "
            f"and the second {_holds(later)}.",
            "Give two runs of the same command, models and paths.",
        )
    warnings = [
        text
        for old, new in matched
        for text in comparability.differences({"before": old, "after": new})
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


def _holds(side: list[RowInRun]) -> str:
    named = list(dict.fromkeys(f"`{e.run.command}` of {e.row.model} on {e.row.path}" for e in side))
    return ", ".join(named[:3]) + (" and more" if named[3:] else "") or "none"


def _rows_of(runs: Sequence[Run]) -> list[RowInRun]:
    if any(run.command == "diff" for run in runs):
        raise CrosspathError("one of these is itself a diff.", "Give the runs that it came from.")
    return [RowInRun(run, row) for run in runs for row in run.results]


def _pair_up(
    before: Sequence[RowInRun], after: Sequence[RowInRun]
) -> list[tuple[RowInRun | None, RowInRun | None]]:
    """The closest matches are made first, so a row changes device or size only if it has to."""
    one_model_each = all(len({entry.row.model for entry in side}) == 1 for side in (before, after))
    partners: dict[RowInRun, RowInRun] = {}
    for closeness in range(5, 0 if one_model_each else 1, -1):
        taken = set(partners.values())
        free: dict[Hashable, deque[RowInRun]] = defaultdict(deque)
        for old in (old for old in before if old not in taken):
            free[_key(old)[:closeness]].append(old)
        for new in (new for new in after if new not in partners):
            if candidates := free[_key(new)[:closeness]]:
                partners[new] = candidates.popleft()
    taken = set(partners.values())
    return [
        *((partners.get(new), new) for new in after),
        *((old, None) for old in before if old not in taken),
    ]


def _key(entry: RowInRun) -> tuple[Hashable, ...]:
    """From what must agree down to what need not."""
    row, command = entry.row, entry.run.command
    question = _SAME_QUESTION.get(command, command)
    path = "" if question == "breaks" else row.path
    was_run = not getattr(row, "generated_only", False)
    # A stored run may lack the shapes, and a commit may change them.
    workload = replace(row.workload, model="", input_shapes=None, prompt_digest=None)
    return (question, path, was_run), row.model, workload, row.device, command
