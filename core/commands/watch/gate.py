"""`watch --check` and `--update`: a program's entry in the baseline that `check` uses."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crosspath.base.secrets import redact_command
from crosspath.commands.check.command import record, settle
from crosspath.commands.watch.launcher import Ending
from crosspath.commands.watch.records import WatchResult
from crosspath.records.breaks import Change
from crosspath.records.run import Run
from crosspath.storage.baseline import BaselineEntry, editing


@dataclass(frozen=True)
class ProgramGate:
    file: Path
    root: Path
    key: str
    known: BaselineEntry | None
    update: bool
    update_with: str

    def settle(self, run: Run, ending: Ending, still_running: Sequence[int]) -> None:
        """The processes are judged as one, since which of them does what can vary."""
        rows: list[WatchResult] = run.results
        worst = max(rows, key=lambda row: (row.status != "ok", row.counts.compiles or 0))
        trace = replace(
            worst.trace,
            breaks=[found for row in rows for found in row.trace.breaks or ()],
            at_recompile_limit=sorted({n for row in rows for n in row.trace.at_recompile_limit}),
        )
        whole = replace(worst, trace=trace)
        if why := _why_not_judged(rows, ending, still_running):
            whole.changes = [Change("untraceable", True, f"the program {why}, so it is not judged")]
            whole.passed = False
        else:
            settle(whole, self.known, self.update, self.update_with)
            if self.update:
                with editing(self.file) as written:
                    record(written.programs, [(self.key, whole)])
        rows[0].changes = whole.changes
        for row in rows:
            row.passed = whole.passed
        run.environment["check"] = {
            "baseline": os.path.relpath(self.file),
            "root": os.path.relpath(self.root),
            "updated": self.update,
            "update_with": self.update_with,
        }


def _why_not_judged(
    rows: Sequence[WatchResult], ending: Ending, still_running: Sequence[int]
) -> str | None:
    if ending.exit_code and not ending.stopped:
        return "failed"
    if any(row.status != "ok" for row in rows):
        return "could not be watched throughout"
    if any(row.notice("no-python", "no-torch") for row in rows):
        return "was not seen to run"
    if any(stall.seconds is None for row in rows for stall in row.timeline):
        return "ended in the middle of a compile"
    if still_running:
        return f"left process {still_running[0]} running, which has torch and may yet compile"
    return None


def key_of(command: Sequence[str], root: Path) -> str:
    """The same from whichever folder, and wherever Python is installed."""
    program = Path(command[0])
    words = [re.sub(r"^python[\d.]*t?$", "python", program.name)]
    for word in command[1:]:
        is_script = word.endswith((".py", ".sh")) and os.path.isfile(word)  # noqa: PTH113
        words.append(os.path.relpath(Path(word).resolve(), root.resolve()) if is_script else word)
    return shlex.join(redact_command(words))
