"""`watch --check` and `--update`: a program's entry in the baseline that `check` uses."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crosspath.base.secrets import redact_command
from crosspath.base.text import listing
from crosspath.commands.check.command import record, settle
from crosspath.commands.watch.launcher import Ending
from crosspath.commands.watch.records import CompileEvent, WatchResult
from crosspath.records.breaks import Change
from crosspath.records.path_info import DEFAULT_PATH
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
    must_hit: bool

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
            stalls = [stall for row in rows for stall in row.timeline]
            if self.update:
                with editing(self.file) as written:
                    record(written.programs, [(self.key, whole)])
                    entry = written.programs[self.key]
                    entry.backends = _backends(stalls)
                    entry.uncacheable = sorted({s.function for s in stalls if s.cache == "bypass"})
            elif self.known:
                whole.changes += _backend_changes(stalls, self.known)
                if self.must_hit:
                    whole.changes += _cache_misses(stalls, self.known)
                whole.passed = not any(change.regression for change in whole.changes)
        rows[0].changes = whole.changes
        for row in rows:
            row.passed = whole.passed
        run.environment["check"] = {
            "baseline": os.path.relpath(self.file),
            "root": os.path.relpath(self.root),
            "updated": self.update,
            "update_with": self.update_with,
        }


def _backends(stalls: Sequence[CompileEvent]) -> list[str]:
    return sorted({stall.backend for stall in stalls if stall.backend})


def _backend_changes(stalls: Sequence[CompileEvent], known: BaselineEntry) -> Iterator[Change]:
    """A baseline from before they were recorded has none, and says nothing."""
    for backend in _backends(stalls):
        if known.backends and backend not in known.backends:
            functions = listing(sorted({s.function for s in stalls if s.backend == backend}))
            message = f"{functions}: the backend is {backend}, and was {listing(known.backends)}"
            yield Change("backend", backend != DEFAULT_PATH, message)


def _cache_misses(stalls: Sequence[CompileEvent], known: BaselineEntry) -> Iterator[Change]:
    """A function that can never be cached is held to that, by the baseline."""
    if not any(stall.cache for stall in stalls):
        yield Change("cache", True, "no graph was looked up in torch's caches")
    missed: dict[str, str] = {}
    for stall in stalls:
        for each in stall.caches:
            is_known = each.state == "bypass" and stall.function in known.uncacheable
            if each.state != "hit" and not is_known:
                missed.setdefault(stall.function, f"cache {each.state}: {each.reason}")
    for function, why in missed.items():
        yield Change("cache", True, f"{function} had a {why}")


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
