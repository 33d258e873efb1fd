"""Which row of the earlier runs answers to which of the later."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

from crosspath.base.errors import CrosspathError
from crosspath.base.records import Run
from crosspath.reports.likeness import Entry

_SAME_QUESTION = {"kernels": "run", "fusion": "run", "check": "breaks"}


def entries(runs: Sequence[Run]) -> list[Entry]:
    if any(run.command == "diff" for run in runs):
        raise CrosspathError("one of these is itself a diff.", "Give the runs that it came from.")
    return [Entry(run, row) for run in runs for row in run.results]


def pair_up(
    before: Sequence[Entry], after: Sequence[Entry]
) -> list[tuple[Entry | None, Entry | None]]:
    """The closest matches are made first, so a row changes device or size only if it has to."""
    one_model_each = all(len({entry.row.model for entry in side}) == 1 for side in (before, after))
    partners: dict[Entry, Entry] = {}
    for closeness in range(5, 0 if one_model_each else 1, -1):
        taken = set(partners.values())
        free: dict[Hashable, deque[Entry]] = defaultdict(deque)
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


def _key(entry: Entry) -> tuple[Hashable, ...]:
    """From what must agree down to what need not."""
    row, command = entry.row, entry.run.command
    question = _SAME_QUESTION.get(command, command)
    path = "" if question == "breaks" else row.path
    was_run = not getattr(row, "generated_only", False)
    # A stored run may lack the shapes, and a commit may change them.
    workload = replace(row.workload, model="", input_shapes=None, prompt_digest=None)
    return (question, path, was_run), row.model, workload, row.device, command
