"""All the workers of one command, and the scratch folder that they share."""

import contextlib
import itertools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from crosspath.base.errors import CrosspathError
from crosspath.records.case import ModelSpec
from crosspath.runtime import janitor, machine, user_cache
from crosspath.runtime.fork_server import Forked, ForkServers, kept_fork_servers
from crosspath.runtime.process import Worker, worker_command
from crosspath.runtime.protocol import Open

# glibc adapts these as a process runs, which makes identical workers differ by up to 12%.
ALLOCATOR_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# Tells a worker its own scratch folder.
FOLDER_VARIABLE = "CROSSPATH_WORKER_FOLDER"
# Each of these would change a precision, or skip a compile, behind the settings' back.
_DROPPED_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "JAX_DEFAULT_MATMUL_PRECISION",
    "JAX_PLATFORM_NAME",
    "JAX_DISABLE_JIT",
    "TORCHDYNAMO_DISABLE",
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_SUPPRESS_ERRORS",
)
# These reach the compilers, and can change a verdict, a count or a time.
_TELLING_VARIABLES = re.compile(
    r"(TORCH_?DYNAMO|TORCHINDUCTOR|TORCH_COMPILE|TRITON|JAX|ONEDNN|DNNL)_(?!(\w+_)?DIR$)\w+"
    r"|XLA_FLAGS|CUDA_LAUNCH_BLOCKING|ATEN_CPU_CAPABILITY"
)

Item = TypeVar("Item")
Done = TypeVar("Done")


def compiler_variables() -> dict[str, str]:
    overruled = {*_DROPPED_VARIABLES, "JAX_PLATFORMS"}
    names = filter(_TELLING_VARIABLES.fullmatch, sorted(os.environ.keys() - overruled))
    return {name: os.environ[name] for name in names}


def search_path() -> list[str]:
    """Workers import crosspath, and any path plug-in, from wherever this process does."""
    # The first entry is left out: it is the script's folder, or the working one.
    return list(filter(None, sys.path[0 if sys.flags.safe_path else 1 :]))


class Stopped(Exception):
    """The command is ending, so a thread that is still at work must record nothing more."""


@dataclass(frozen=True)
class Caches:
    """Where workers keep what outlives the command. With neither folder, nothing does."""

    # From --cache, for everything.
    given: Path | None = None
    # The user's cache folder: for the machine's files and, if `warm`, for each model's too.
    home: Path | None = None
    warm: bool = False

    def for_model(self, spec: ModelSpec) -> Path | None:
        if self.home and self.warm:
            return user_cache.entry(self.home / user_cache.MODELS, spec.source)
        return self.given and user_cache.entry(self.given / user_cache.MODELS)


class WorkerPool:
    def __init__(self, caches: Caches, forks: bool = False) -> None:
        """A GPU's driver does not survive a fork, so `forks` is for machines without one."""
        self._caches, self._forks = caches, forks
        self._own_servers = ForkServers()
        self._servers = kept_fork_servers() or self._own_servers
        self._workers: dict[int, Worker] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._stopped = False

    def __enter__(self) -> Self:
        try:
            if self._caches.given:
                (self._caches.given / user_cache.MACHINE).mkdir(parents=True, exist_ok=True)
            self.scratch = Path(tempfile.mkdtemp(prefix="crosspath-"))
        except OSError as error:
            raise CrosspathError(
                f"the folder {error.filename} could not be made: {error.strerror}.",
                "Point --cache and TMPDIR at writable folders.",
            ) from error
        self._janitor = janitor.start(self.scratch)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._janitor.communicate()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            workers = list(self._workers.values())
        for worker in workers:
            worker.close()
        for pid in self._own_servers.trim(keep=0):
            self._forget(pid)
        self._servers.trim()

    def raise_if_stopped(self) -> None:
        if self._stopped:
            raise Stopped

    def new_folder(self) -> Path:
        folder = self.scratch / str(next(self._numbers))
        folder.mkdir()
        return folder

    def spawn(self, request: Open, folder: Path | None = None) -> Worker:
        """A worker given an earlier one's folder finds its caches."""
        self.raise_if_stopped()
        environment = self._environment(folder or self.new_folder(), request)
        fork = partial(self._fork, request, environment)
        worker = Worker(environment, self._forget, fork=fork, revision=request.case.revision)
        with self._lock:
            self._workers[worker.pid] = worker
            self._tell_janitor(f"+{worker.pid}")
        if self._stopped:
            worker.close()
            raise Stopped
        worker.start(request)
        return worker

    def each(self, work: Callable[[Item], Done], items: Iterable[Item], jobs: int) -> list[Done]:
        """Does `work` for `jobs` items at a time. An error or Ctrl-C stops every worker."""
        with ThreadPoolExecutor(jobs) as pool:
            try:
                return list(pool.map(work, items))
            except BaseException:
                self.stop()
                raise

    def _fork(self, request: Open, environment: dict[str, str], connection: int) -> Forked | None:
        if not (self._forks and request.preload):
            return None
        revision = request.case.revision
        with self._lock:
            self.raise_if_stopped()
            # Another revision's code lies in this command's scratch folder, and goes with it.
            servers = self._own_servers if revision else self._servers
            server = servers.get(worker_command(revision), environment, bool(revision))
            if servers is self._own_servers:
                self._tell_janitor(f"+{server.process.pid}")
        folder = revision.folder if revision else Path.cwd()
        try:
            return server.fork(request.preload, environment, folder, connection)
        except (OSError, ValueError):  # a new process will show what killed the server
            self.raise_if_stopped()
            return None

    def _forget(self, pid: int) -> None:
        with self._lock:
            self._workers.pop(pid, None)
            self._tell_janitor(f"-{pid}")

    def _tell_janitor(self, line: str) -> None:
        assert self._janitor.stdin
        with contextlib.suppress(BrokenPipeError):
            self._janitor.stdin.write(f"{line}\n".encode())

    def _environment(self, folder: Path, request: Open) -> dict[str, str]:
        kept = self._caches.for_model(request.case.spec)
        # XLA's code depends on the thread count, and its key does not. Nor does older Inductor's.
        caches = (kept or folder) / f"threads-{request.case.threads}"
        machines = self._caches.given or self._caches.home or folder
        threads, revision = str(request.case.threads), request.case.revision
        (folder / "tmp").mkdir(exist_ok=True)
        inherited = {k: v for k, v in os.environ.items() if k not in _DROPPED_VARIABLES}
        gpu = "rocm" if machine.torch_built_with("hip") else "cuda"
        gpu = "oneapi" if request.case.device.startswith("xpu") else gpu
        return {
            # Its official builds report usage unless this is set before they load.
            "ORT_DISABLE_TELEMETRY": "1",
            **inherited,
            **ALLOCATOR_SETTINGS,
            FOLDER_VARIABLE: str(folder),
            "PYTHONPATH": os.pathsep.join(revision.search_path if revision else search_path()),
            user_cache.MACHINE_VARIABLE: str(machines / user_cache.MACHINE),
            user_cache.UNKEPT_VARIABLE: str(folder / "graphs") if kept else "",
            # An extension that is built on import goes by its name, which both sides share.
            **({"TORCH_EXTENSIONS_DIR": str(self.scratch / "extensions")} if revision else {}),
            "TMPDIR": str(folder / "tmp"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "JAX_COMPILATION_CACHE_DIR": str(caches / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_PLATFORMS": f"{gpu},cpu" if request.case.on_gpu else "cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
            "PJRT_NPROC": threads,
            **request.variables,
        }
