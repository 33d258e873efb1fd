"""Imports torch once, and forks each worker from there.

multiprocessing's own fork server takes the parent's environment and reruns its main module, and a
worker must have neither. Nothing here runs a model, so no thread pool or device is inherited.
"""

import contextlib
import gc
import importlib
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

_LONGEST_ORDER = 1 << 20
# Read only when they are needed. Any other variable may have been read as torch loaded.
_READ_LATE = re.compile(
    r"PYTHONPATH|TMPDIR|TORCH_EXTENSIONS_DIR|PATH|GITHUB_ACTIONS|PYTEST_CURRENT_TEST|CROSSPATH_\w+"
    r"|CUDA_VISIBLE_DEVICES"  # a machine that forks has no GPU to hide
    r"|(TORCHINDUCTOR|TRITON|JAX_COMPILATION)_CACHE_DIR"
)
_MOST_SERVERS = 8


class Forked:
    """As much of `subprocess.Popen` as a worker's handle needs."""

    def __init__(self, reports: socket.socket, stderr: int) -> None:
        self._reports, self._reading = reports, threading.Lock()
        self.stderr = os.fdopen(stderr, "rb", buffering=0)
        self.pid = int(reports.recv(32))
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        with self._reading:
            if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
                # With no report the server has gone, which happens when it is killed with the rest.
                self.returncode = int(self._reports.recv(32) or -signal.SIGKILL)
                self._reports.close()
        return self.returncode


class ForkServer:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        # Imported besides what each worker asks for.
        self.preload: tuple[str, ...] = ()
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno()), "--fork"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def fork(
        self, modules: Sequence[str], environment: Mapping[str, str], folder: Path, connection: int
    ) -> Forked:
        """Waits for `modules` to be imported. Raises OSError or ValueError if it has gone."""
        reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        stderr, written = os.pipe()
        try:
            order = pickle.dumps(((*modules, *self.preload), dict(environment), str(folder)))
            socket.send_fds(self._orders, [order], [connection, theirs.fileno(), written])
        finally:
            theirs.close()
            os.close(written)
        return Forked(reports, stderr)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._orders.close()


class ForkServers:
    """One server for each interpreter and environment. Each ends when this process does."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._preload = tuple(preload)
        self._servers: dict[Hashable, ForkServer] = {}
        self._lock = threading.Lock()

    def get(
        self, command: Sequence[str], environment: Mapping[str, str], is_other_origin: bool
    ) -> ForkServer:
        at_import = {item for item in environment.items() if not _READ_LATE.fullmatch(item[0])}
        key = (tuple(command), frozenset(at_import), is_other_origin)
        with self._lock:
            server = self._servers.pop(key, None)
            if server is None or server.process.poll() is not None:
                server = ForkServer(command, environment)
            self._servers[key] = server  # the latest used is the last
            return server

    def trim(self, keep: int = _MOST_SERVERS) -> list[int]:
        """For the end of a command, since workers need theirs. Returns the IDs that it ended."""
        with self._lock:
            surplus = [*self._servers][: max(0, len(self._servers) - keep)]
            ended = [self._servers.pop(key) for key in surplus]
            for server in self._servers.values():  # worth it only if another command comes
                server.preload = self._preload
        for server in ended:
            server.close()
        return [server.process.pid for server in ended]


_kept: list[ForkServers] = []


@contextlib.contextmanager
def keeping_fork_servers(preload: Sequence[str] = ()) -> Iterator[None]:
    """Inside it, commands share their servers, so that only the first waits for torch to load."""
    if _kept:
        yield
        return
    _kept.append(ForkServers(preload))
    try:
        yield
    finally:
        _kept.pop().trim(keep=0)


def kept_fork_servers() -> ForkServers | None:
    return _kept[0] if _kept else None


def serve_forks(descriptor: int) -> int:
    """Returns only in a worker, with the descriptor of its connection."""
    orders, reports = socket.socket(fileno=descriptor), dict[int, int]()

    def reap() -> None:
        for pid in list(reports):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with contextlib.suppress(OSError):
                    os.write(reports[pid], b"%d" % os.waitstatus_to_exitcode(status))
                os.close(reports.pop(pid))

    gc.disable()
    wakes, woken = socket.socketpair()
    woken.setblocking(False)
    signal.set_wakeup_fd(woken.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if wakes in select.select([orders, wakes], [], [])[0]:
            wakes.recv(4096)
            reap()
            continue
        order, given, *_ = socket.recv_fds(orders, _LONGEST_ORDER, 3)
        if not order:
            os._exit(0)
        modules, environment, folder = pickle.loads(order)
        connection, report, stderr = given
        _take_on(environment, folder)
        for module in modules:
            with contextlib.suppress(Exception):  # the worker tries again, and reports why
                importlib.import_module(module)
        gc.freeze()
        if pid := os.fork():
            os.setpgid(pid, pid)
            reports[pid] = report
            os.write(report, b"%d" % pid)
            os.close(connection)
            os.close(stderr)
            continue
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(stderr, sys.stderr.fileno())
        for inherited in (
            *reports.values(),
            report,
            stderr,
            *(s.detach() for s in (orders, wakes, woken)),
        ):
            os.close(inherited)
        gc.enable()
        return connection


def _take_on(environment: Mapping[str, str], folder: str) -> None:
    """Puts this process where a new one would start."""
    os.chdir(folder)
    earlier, now = (each["PYTHONPATH"].split(os.pathsep) for each in (os.environ, environment))
    sys.path[:] = [*now, *(entry for entry in sys.path if entry not in earlier)]
    importlib.invalidate_caches()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
