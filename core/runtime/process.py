"""The parent's handle on one worker process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import psutil

from crosspath.base.errors import first_line
from crosspath.records.case import Revision
from crosspath.records.checks import Stage, StageListener
from crosspath.runtime.fork_server import Forked
from crosspath.runtime.protocol import (
    BadInput,
    Failure,
    Open,
    Reply,
    Request,
    Response,
    StageChanged,
)

# Importing is not the path's doing, so it has a limit of its own, generous for a cold disk.
START_LIMIT_S = 600.0
_LOG_TAIL_BYTES = 16_000
_MAIN = "crosspath.worker.serve"


def worker_command(revision: Revision | None) -> tuple[str, ...]:
    return (revision.python if revision else sys.executable, "-P", "-m", _MAIN)


class Worker:
    """Leads a process group of its own, so that the compilers it starts end with it.

    A rank does not: it stays in the group of the worker that started it.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        on_close: Callable[[int], None] = lambda pid: None,
        leads_group: bool = True,
        fork: Callable[[int], Forked | None] | None = None,
        revision: Revision | None = None,
    ) -> None:
        self._leads_group = leads_group
        self.stage: Stage = "build"
        self._on_stage: StageListener | None = None
        self._on_close = on_close
        self._log = b""
        self._starting = False
        self._closing = threading.Lock()
        self._closed = False
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = (fork and fork(theirs.fileno())) or subprocess.Popen(
                [*worker_command(revision), str(theirs.fileno())],
                cwd=revision.folder if revision else None,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=leads_group,
            )
        ours.setblocking(True)
        self._connection = Connection(ours.detach())
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._keep_log_tail, daemon=True)
        self._reader.start()

    def start(self, request: Open) -> None:
        """Has it do its imports, without waiting for that."""
        self._starting = True
        self._send(request)

    def wait_until_started(self) -> None:
        if self._starting:
            self._starting = False
            self._receive(START_LIMIT_S)

    def ask(
        self, request: Request[Reply], timeout: float, on_stage: StageListener | None = None
    ) -> Reply:
        """Raises Failure if there is no answer, and CrosspathError for bad input."""
        self._on_stage = on_stage
        self.wait_until_started()
        self._send(request)
        return self._receive(timeout)

    def cpu_seconds(self) -> float:
        """With that of its ranks."""
        seconds = 0.0
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            seconds += sum(process.cpu_times()[:2])
            for child in process.children():
                seconds += sum(child.cpu_times()[:2]) if _MAIN in child.cmdline() else 0.0
        return seconds

    def close(self) -> None:
        with self._closing:
            if not self._closed:
                self._closed = True
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if self._leads_group:
                        os.killpg(self.pid, signal.SIGKILL)
                    elif self._process.poll() is None:
                        os.kill(self.pid, signal.SIGKILL)
                self._process.wait()
                self._on_close(self.pid)

    def _send(self, request: Request[Any]) -> None:
        with contextlib.suppress(ConnectionError):  # a death is found, and explained, on receiving
            self._connection.send(request)

    def _receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                if not self._connection.poll(min(left, 1.0)):
                    if self._process.poll() is None:
                        continue
                    raise EOFError  # dead, though a child of its own holds the socket open
                message = self._connection.recv()
            except (EOFError, OSError):
                raise self._death() from None
            if isinstance(message, Response):
                return message.value
            if isinstance(message, StageChanged):
                self.stage = message.stage
                if self._on_stage:
                    self._on_stage(message.stage)
            elif isinstance(message, BadInput):
                message.error.add_note(f"In the worker:\n{message.traceback}")
                raise message.error
            else:
                raise message
        self.close()
        raise Failure("timeout", self.stage, f"did not finish in {timeout:g} s (--timeout)")

    def _death(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.close()
        self._reader.join(1)
        code, log = self._process.returncode or 0, self._log.decode(errors="replace")
        if code == -signal.SIGKILL:
            reason = "killed by SIGKILL, which most often means that the machine ran out of memory"
        elif code < 0:
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            reason = f"died with {name} ({signal.strsignal(-code)})"
        else:
            last = first_line(log.strip().rpartition("\n")[2])
            reason = f"exited with status {code}" + (f", after printing: {last}" if last else "")
        return Failure("crashed", self.stage, reason, log or None)

    def _keep_log_tail(self) -> None:
        """A model may print without end, so only the last of it is kept."""
        assert self._process.stderr
        with self._process.stderr as stream:
            while chunk := stream.read(1 << 16):
                self._log = (self._log + chunk)[-_LOG_TAIL_BYTES:]
