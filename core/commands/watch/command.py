"""`watch`: run the program, gather what its agents saw, and with a flag, gate it."""

import contextlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec

from crosspath.base.errors import CrosspathError
from crosspath.base.secrets import redact_command, redact_command_line
from crosspath.commands.watch.gate import ProgramGate, key_of
from crosspath.commands.watch.launcher import Agent, Ending, Launcher, check_command, command_words
from crosspath.commands.watch.records import Event, Process, WatchResult
from crosspath.commands.watch.rows import make_rows, mark_incomplete
from crosspath.engine.command import command as interface
from crosspath.engine.config import find_config
from crosspath.engine.flags import Flag, positive
from crosspath.engine.options import SAVING, read_options
from crosspath.records.run import Run
from crosspath.reports.pages.check import annotations
from crosspath.runtime import machine, user_cache
from crosspath.storage.baseline import read_baseline
from crosspath.storage.run_folder import RunFolder

_COMMAND = Flag("The program, after --.", "COMMAND", list[str], "", lambda given, _: given or [])
_COST = "Time the ops that each break leaves outside graphs, in a few early calls."
_MUST_HIT = "With --check, also fail if a graph is not taken from torch's caches."
_AGENT, _FOLLOWED = "crosspath.commands.watch.agent:WatchAgent", ("torch", "torch._dynamo")
_LOST = "its log in TMPDIR could not be written, or was removed"


def _exit_status(run: Run) -> int:
    code = run.results[0].exit_code
    if code and not run.environment["watch"]["stopped"]:
        return code if code > 0 else 128 - code
    return int("check" in run.environment and not run.passed)


@interface(SAVING, annotations=annotations, program_status=_exit_status)
def watch(
    command: Annotated[Any, _COMMAND] = None,
    *,
    stop_after: Annotated[
        float | None, Flag("End the program after this long.", "SECONDS", float)
    ] = None,
    cost: Annotated[bool, Flag(_COST)] = False,
    capture: Annotated[Any, Flag("Save its models and some real calls here.", "DIR", Path)] = None,
    check: Annotated[bool, Flag("Exit with 1 on a regression against the baseline.")] = False,
    update: Annotated[bool, Flag("Write the baseline.")] = False,
    baseline: Annotated[Any, Flag("Default: crosspath-baseline.json.", "FILE", Path)] = None,
    must_hit: Annotated[bool, Flag(_MUST_HIT)] = False,
    name: Annotated[str | None, Flag("Its name there. Default: the command.", "NAME")] = None,
    **options: Any,
) -> Any:
    """What does torch.compile do in my real program?

    Given a command, as a list or a string, runs it and returns the `Run`. Given none, it is for
    `with crosspath.watch() as seen:`, and `seen` is the `Run`, filled in when the block ends.
    """
    out = read_options(options).out
    words = command_words(command, "watch")
    if stop_after is not None:
        positive(stop_after, "--stop-after")
        if not words:
            raise CrosspathError("stop_after needs a command to stop.", "Leave it out.")
    if baseline and not (check or update):
        raise CrosspathError("--baseline is for the gate.", "Add --check or --update.")
    if must_hit and not check:
        raise CrosspathError("--must-hit is for the gate.", "Add --check.")
    if (check or update) and not (words or name):
        raise CrosspathError("a block needs a name in the baseline.", 'Give it name="…".')
    if words:
        check_command(words, "watch")
    config, shown = find_config(Path.cwd()), redact_command(words)
    name = name and redact_command_line(name)
    gate = None
    if check or update:
        file = Path(baseline).absolute() if baseline else config.baseline
        key, known = name or key_of(words, config.root), read_baseline(file)
        given = {"--baseline": baseline, "--name": name, "--stop-after": stop_after}
        flags = [str(word) for pair in given.items() if pair[1] for word in pair]
        again = shlex.join(["crosspath", "watch", "--update", *flags, "--", *shown])
        entry = known.programs.get(key) if known else None
        again = again if words else "crosspath.watch(update=True, …)"
        gate = ProgramGate(file, config.root, key, entry, update, again, must_hit)
    label = name or shlex.join(shown) or "this block"
    # What the last watched run is known by. Its arguments may be what changed a key.
    program = name or next((word for word in shown if word.endswith((".py", ".sh"))), label)
    watching = _Watching(label, config.root, cost, _empty_folder(capture), gate, program)
    return watching.program(words, stop_after, out) if words else watching.block(out)


class _Watching:
    def __init__(
        self,
        name: str,
        root: Path,
        cost: bool,
        capture: Path | None,
        gate: ProgramGate | None,
        program: str,
    ) -> None:
        self._program = program
        self._name, self._root, self._cost = name, root, cost
        self._capture, self._gate = capture, gate
        self._about: dict[str, Any] = {
            "cost": cost,
            "capture": capture and str(capture),
            "stopped": False,
        }
        environment = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {},
            "hardware": machine.hardware(),
            "watch": self._about,
        }
        self._run = Run(command="watch", environment=environment, results=[])

    def program(self, words: Sequence[str], stop_after: float | None, out: Path | None) -> Run:
        self._about["command"] = redact_command(words)
        lent = ["cloudpickle"] if self._capture else []
        with (
            RunFolder(out) as folder,
            user_cache.in_use() as home,
            Launcher(words, Agent(_AGENT, self._agent(home), Event, _FOLLOWED, lent)) as program,
        ):

            def save() -> None:
                self._fill(list(program.logs.values()))
                folder.save(self._run)

            ending = program.run(stop_after, save)
            running = program.still_running() if self._gate else []
            self._finish(list(program.logs.values()), ending, program.lost_events, running)
            folder.save(self._run)
        return self._run

    @contextlib.contextmanager
    def block(self, out: Path | None) -> Iterator[Run]:
        self._about["command"], rank = None, os.environ.get("RANK", "")
        process = Process(
            os.getpid(), time.time(), sys.executable, True, int(rank) if rank.isdecimal() else None
        )
        log, ending = [Event(process=process)], Ending(1, False)
        with RunFolder(out) as folder, user_cache.in_use() as home:
            try:
                with _watching_this_process(
                    lambda e: log.append(msgspec.convert(e, Event)), self._agent(home)
                ):
                    yield self._run
                ending = Ending(0, False)
            finally:
                self._finish([log], ending)
                folder.save(self._run)

    def _agent(self, home: Path | None) -> dict[str, Any]:
        capture = self._capture and str(self._capture.absolute())
        given: dict[str, Any] = {"root": str(self._root), "cost": self._cost, "capture": capture}
        given["keys"] = None
        with contextlib.suppress(OSError):  # a miss then has no earlier key to be set against
            if home:
                key = ("watch", str(self._root), self._program)
                given["keys"] = str(user_cache.entry(home / user_cache.MODELS, *key))
        self._about["started_at"] = given["started"] = time.time()
        return given

    def _fill(self, logs: Sequence[Sequence[Event]]) -> None:
        self._run.results = make_rows(self._name, logs, self._cost)
        versions = (event.versions for log in logs for event in log if event.versions)
        self._run.environment["versions"] = next(versions, {})

    def _finish(
        self,
        logs: Sequence[Sequence[Event]],
        ending: Ending,
        lost_events: bool = False,
        still_running: Sequence[int] = (),
    ) -> None:
        self._fill(logs)
        if lost_events:
            mark_incomplete(self._run.results[0], _LOST)
        self._about["stopped"] = ending.stopped
        self._about["seconds"] = time.time() - self._about.pop("started_at")
        for row in self._run.results:
            row.exit_code = ending.exit_code
        _keep_finished_captures(self._run.results)
        if self._gate:
            self._gate.settle(self._run, ending, still_running)
        self._run.complete = True


def _empty_folder(given: Any) -> Path | None:
    if given is None:
        return None
    folder = Path(given)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_usable = not any(folder.iterdir()) and os.access(folder, os.W_OK)
    except OSError:
        is_usable = False
    if not is_usable:
        raise CrosspathError(
            f"{folder} is not an empty folder that can be written to.",
            "It was left alone. Give --capture a new folder.",
        )
    return folder


def _keep_finished_captures(rows: Sequence[WatchResult]) -> None:
    """Until a program compiles something, it cannot be known that its eager calls are not it."""
    compiles = any(each.compiled and each.calls for row in rows for each in row.captured)
    for row in rows:
        saved = [each for each in row.captured if not each.failure]
        for each in (e for e in saved if not e.calls or e.compiled != compiles):
            shutil.rmtree(each.folder, ignore_errors=True)
            row.captured.remove(each)
        row.captured = [replace(each, disk_bytes=_size_of(each.folder)) for each in row.captured]


def _size_of(folder: str) -> int:
    return sum(file.stat().st_size for file in Path(folder).glob("[!.]*"))


@contextlib.contextmanager
def _watching_this_process(
    write: Callable[[dict[str, Any]], None], plan: Mapping[str, Any]
) -> Iterator[None]:
    """Watches the caller's own process."""
    from crosspath.commands.watch.agent import WatchAgent

    with WatchAgent(write, **plan) as watching:
        watching.follow("torch._dynamo")
        yield
