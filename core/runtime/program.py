"""Runs the user's command as it is, with a guest of ours in each of its Pythons.

As a script, this is the janitor that ends the command if the parent is killed.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from crosspath.base.errors import CrosspathError
from crosspath.base.frames import package_folder
from crosspath.base.watch_records import Event

_MARK = "CROSSPATH_WATCH"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_OURS = ("crosspath", *(f"crosspath.{name}" for name in ("capture", "models", "paths", "reports")))
_GRACE_S, _POLL_S, _REPORT_EVERY_S = 5.0, 0.05, 1.0
_HAS_TORCH = "import importlib.util as u, sys; sys.exit(0 if u.find_spec('torch') else 3)"


class Ending(NamedTuple):
    exit_code: int
    # By --stop-after.
    stopped: bool


def check_command(command: Sequence[str]) -> None:
    name = command[0]
    if not shutil.which(name):
        if Path(name).is_file():
            fix = f"Name its interpreter, as in `crosspath watch -- python {name}`."
            raise CrosspathError(f"{name} cannot be run as a command.", fix)
        raise CrosspathError(f"there is no command {name!r}.", "Check its spelling, and PATH.")
    if re.fullmatch(r"python[\d.]*t?", Path(name).name):
        asked = [name, "-c", _HAS_TORCH]
        if subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True).returncode == 3:
            raise CrosspathError(
                f"{shutil.which(name)} has no torch, so there is nothing to watch.",
                "Name the Python that has it. If this one only starts that one, put `env` first.",
            )


class Program(contextlib.ExitStack):
    def __init__(self, command: Sequence[str], guest: dict[str, Any]) -> None:
        super().__init__()
        self._command = command
        self._folder = Path(tempfile.mkdtemp(prefix="crosspath-watch-")).resolve()
        self.callback(shutil.rmtree, self._folder, ignore_errors=True)
        plan = {
            "guest": guest,
            "packages": {name: str(package_folder(name)) for name in _OURS},
            "lent": {"cloudpickle": str(package_folder("cloudpickle"))} if guest["capture"] else {},
        }
        (self._folder / "plan.json").write_text(json.dumps(plan), encoding="utf-8")
        shutil.copy(Path(__file__).with_name("guest_startup.py"), self._folder / "sitecustomize.py")
        self._read_to: dict[Path, int] = {}
        self.logs: dict[Path, list[Event]] = {}

    def run(self, stop_after: float | None, on_news: Callable[[], None]) -> Ending:
        search = [str(self._folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(search), _MARK: str(self._folder)}
        # A terminal gives input and Ctrl-C to one group. Without one, a group of its own keeps
        # the program from getting a signal twice.
        apart = not _has_terminal()
        with self._janitor(), _Signals() as signals:
            try:
                process = subprocess.Popen(
                    self._command, env=env, close_fds=False, process_group=0 if apart else None
                )
            except OSError as error:
                cause = f"{self._command[0]} could not be started: {error.strerror}."
                raise CrosspathError(cause, "Check that it runs by itself.") from error
            start = reported = time.monotonic()
            stopped = False
            try:
                while process.poll() is None and not stopped:
                    for number, from_terminal in signals.wait(_POLL_S):
                        if apart or not from_terminal:
                            with contextlib.suppress(ProcessLookupError):
                                (os.killpg if apart else os.kill)(process.pid, number)
                    now = time.monotonic()
                    stopped = stop_after is not None and now - start >= stop_after
                    if now - reported >= _REPORT_EVERY_S:
                        reported = now
                        if self.read():
                            on_news()
            finally:
                if process.poll() != 0:
                    end_all(self._folder, process)
        self.read()
        return Ending(process.wait(), stopped)

    def read(self) -> bool:
        """Takes in what the guests have written, and says whether there was any."""
        before = dict(self._read_to)
        for file in self._folder.glob("*.jsonl"):
            with file.open("rb") as log:
                log.seek(self._read_to.setdefault(file, 0))
                whole = log.read().rpartition(b"\n")
            self._read_to[file] += len(whole[0] + whole[1])
            # The standard library's reader takes the lone surrogates of odd file names.
            events = (msgspec.convert(json.loads(line), Event) for line in whole[0].splitlines())
            self.logs.setdefault(file, []).extend(events)
        return before != self._read_to

    @contextlib.contextmanager
    def _janitor(self) -> Iterator[None]:
        janitor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with janitor:
            try:
                yield
            finally:
                janitor.kill()


class _Signals(contextlib.ExitStack):
    """Catches the signals that are the program's to answer."""

    def __enter__(self) -> "_Signals":
        self._numbers: list[int] = []
        self._caught: list[tuple[int, bool]] = []
        self._blocked = False
        is_main = threading.current_thread() is threading.main_thread()
        for number in (getattr(signal, name) for name in _PASSED_ON if is_main):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which it inherits
                self.callback(signal.signal, number, signal.signal(number, self._catch))
                self._numbers.append(number)
        return self

    def wait(self, seconds: float) -> list[tuple[int, bool]]:
        """Each signal, and whether the terminal sent it, and so to the program too."""
        if self._numbers and hasattr(signal, "sigtimedwait"):
            if not self._blocked:  # only now, because a child would inherit it
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
                self.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
                self._blocked = True
            if sent := signal.sigtimedwait(self._numbers, seconds):
                self._caught.append((sent.si_signo, not sent.si_pid))
        else:
            time.sleep(seconds)
        caught, self._caught = self._caught, []
        return caught

    def _catch(self, number: int, _: Any) -> None:
        self._caught.append((number, number in (signal.SIGINT, signal.SIGQUIT)))


def end_all(folder: Path, first: "subprocess.Popen[bytes] | None" = None) -> None:
    """Every process of the command, also one that has lost its parent or left its group."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        left = _processes_of(folder)
        if first and first.poll() is None:
            root = psutil.Process(first.pid)
            left |= {root, *root.children(recursive=True)}
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + _GRACE_S
        while any(map(_is_alive, left)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def _processes_of(folder: Path) -> set[psutil.Process]:
    """By the mark in their environment, or by their log if a new title has wiped that."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            log = folder / f"{process.pid}.jsonl"
            wrote = log.exists() and process.create_time() <= log.stat().st_mtime
            if wrote or process.environ().get(_MARK) == str(folder):
                found.add(process)
    return found


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


if __name__ == "__main__":
    sys.stdin.read()
    end_all(Path(sys.argv[1]))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
