"""Runs the user's command as it is, with an agent of ours in each of its Pythons."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import psutil

from crosspath.base.errors import CrosspathError
from crosspath.base.frames import package_folder
from crosspath.commands.watch import sitecustomize
from crosspath.commands.watch.records import Event
from crosspath.commands.watch.signal_relay import SignalRelay
from crosspath.runtime import janitor

Line = TypeVar("Line")
_MARK = "CROSSPATH_WATCH"
_OURS = ("crosspath", *(f"crosspath.{name}" for name in ("capture", "models", "paths", "reports")))
_GRACE_S, _POLL_S, _REPORT_EVERY_S = 5.0, 0.05, 1.0
_HAS_TORCH = "import importlib.util as u, sys; sys.exit(0 if u.find_spec('torch') else 3)"


class Ending(NamedTuple):
    exit_code: int
    # By --stop-after.
    stopped: bool
    # Whether we were sent a signal meanwhile, as by Ctrl-C.
    signalled: bool = False


def command_words(command: Any, verb: str) -> list[str]:
    """From a list or a string. None gives no words."""
    words = shlex.split(command) if isinstance(command, str) else [*map(os.fspath, command or ())]
    if command is not None and not words:
        raise CrosspathError("no command was given.", f"Try `crosspath {verb} -- python main.py`.")
    return words


def check_command(command: Sequence[str], verb: str) -> None:
    name = command[0]
    if not shutil.which(name):
        if Path(name).is_file():
            fix = f"Name its interpreter, as in `crosspath {verb} -- python {name}`."
            raise CrosspathError(f"{name} cannot be run as a command.", fix)
        raise CrosspathError(f"there is no command {name!r}.", "Check its spelling, and PATH.")
    if re.fullmatch(r"python[\d.]*t?", Path(name).name):
        asked = [name, "-c", _HAS_TORCH]
        if subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True).returncode == 3:
            raise CrosspathError(
                f"{shutil.which(name)} has no torch, so there is nothing to {verb}.",
                "Name the Python that has it. If this one only starts that one, put `env` first.",
            )


@dataclass(frozen=True)
class Agent(Generic[Line]):
    """What runs in each of the command's Pythons."""

    # Its class, as MODULE:NAME, and that class's arguments.
    kind: str
    arguments: dict[str, Any]
    # Each line of its log. It has the field `failure`.
    line: type[Line]
    # It is told when the program has imported each of these.
    follow: Sequence[str]
    # Our packages that it may import, if the program's environment lacks them.
    lent: Sequence[str] = ()


class Launcher(contextlib.ExitStack, Generic[Line]):
    def __init__(self, command: Sequence[str], agent: Agent[Line]) -> None:
        super().__init__()
        self._command, self._line = command, agent.line
        plan = {
            "kind": agent.kind,
            "agent": agent.arguments,
            "follow": agent.follow,
            "packages": {name: str(package_folder(name)) for name in _OURS},
            "lent": {name: str(package_folder(name)) for name in agent.lent},
        }
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="crosspath-watch-")).resolve()
            self.enter_context(janitor.start(self._folder))
            (self._folder / "plan.json").write_text(json.dumps(plan), encoding="utf-8")
            (self._folder / sitecustomize.NOTHING_LOST).touch()
            shutil.copy(sitecustomize.__file__, self._folder / "sitecustomize.py")
        except OSError as error:
            self.close()
            raise CrosspathError(
                f"a scratch folder could not be filled: {error.strerror}.",
                "Point TMPDIR at a writable folder that has room.",
            ) from error
        self._read_to: dict[Path, int] = {}
        self.logs: dict[Path, list[Line]] = {}

    def run(
        self,
        stop_after: float | None = None,
        on_news: Callable[[], None] = lambda: None,
        variables: Mapping[str, str] | None = None,
        **streams: Any,
    ) -> Ending:
        """What the command leaves running is left alone, unless `stop_after` ends it."""
        search = [str(self._folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(search), _MARK: str(self._folder)}
        env |= variables or {}
        with SignalRelay(self._command) as signals:
            try:
                process = subprocess.Popen(self._command, env=env, close_fds=False, **streams)
            except OSError as error:
                cause = f"{self._command[0]} could not be started: {error.strerror}."
                raise CrosspathError(cause, "Check that it runs by itself.") from error
            signals.follow(process)
            start = reported = time.monotonic()
            stopped = False
            while process.poll() is None:
                signals.pass_on()
                now = time.monotonic()
                if stop_after is not None and now - start >= stop_after:
                    stopped = True
                    _end_all(self._folder, process)
                elif now - reported >= _REPORT_EVERY_S:
                    reported = now
                    # A fault here must not cost the program. The last save will show it.
                    with contextlib.suppress(Exception):
                        if self.read():
                            on_news()
                time.sleep(_POLL_S)
        self.read()
        return Ending(process.returncode, stopped, signals.was_signalled)

    def read(self) -> bool:
        """Takes in what the agents have written, and says whether there was any."""
        before = dict(self._read_to)
        for file in self._folder.glob("*.jsonl"):
            with file.open("rb") as log:
                log.seek(self._read_to.setdefault(file, 0))
                whole = log.read().rpartition(b"\n")
            self._read_to[file] += len(whole[0] + whole[1])
            self.logs.setdefault(file, []).extend(map(self._event, whole[0].splitlines()))
        return before != self._read_to

    @property
    def lost_events(self) -> bool:
        files = (self._folder / sitecustomize.NOTHING_LOST, *self.logs)
        return not all(file.exists() for file in files)

    def still_running(self: "Launcher[Event]") -> list[int]:
        """The processes that loaded torch and outlive the command, given a moment to end."""
        left = []
        for file, log in self.logs.items():
            if any(event.versions or event.compile for event in log):
                with contextlib.suppress(psutil.Error):
                    left.append(psutil.Process(int(file.stem)))
        left = _wait_for([process for process in left if _has_log(process, self._folder)])
        self.read()
        return sorted(process.pid for process in left)

    def _event(self, line: bytes) -> Line:
        try:
            # The standard library's reader takes the lone surrogates of odd file names.
            return msgspec.convert(json.loads(line), self._line)
        except ValueError:
            return msgspec.convert({"failure": "a line of its log is damaged"}, self._line)


def _end_all(folder: Path, first: "subprocess.Popen[bytes]") -> None:
    """Every process of the command, also one that has lost its parent or left its group."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        left = _processes_of(folder)
        if first.poll() is None:
            root = psutil.Process(first.pid)
            left |= {root, *root.children(recursive=True)}
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        _wait_for(list(left))


def _processes_of(folder: Path) -> set[psutil.Process]:
    """By the mark in their environment, or by their log if a new title has wiped that."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if _has_log(process, folder) or process.environ().get(_MARK) == str(folder):
                found.add(process)
    return found


def _has_log(process: psutil.Process, folder: Path) -> bool:
    """One that is older than the process is that of an earlier one with its ID."""
    with contextlib.suppress(psutil.Error, OSError):
        return process.create_time() <= (folder / f"{process.pid}.jsonl").stat().st_mtime
    return False


def _wait_for(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Returns those that are still alive."""
    deadline = time.monotonic() + _GRACE_S
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return alive


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
