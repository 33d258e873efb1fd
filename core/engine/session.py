"""What every command sets up: a run to fill, a folder to save it in, workers and progress."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from crosspath.base.secrets import redact_settings
from crosspath.engine.options import Settings
from crosspath.engine.path_registry import file_stamps, known_paths, path_packages
from crosspath.records.run import Run
from crosspath.reports.verdict import verdicts
from crosspath.runtime import machine, user_cache
from crosspath.runtime.pool import ALLOCATOR_SETTINGS, Caches, WorkerPool, compiler_variables
from crosspath.runtime.progress import Progress
from crosspath.storage.run_folder import RunFolder


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the run so far."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run


@dataclass
class Session:
    settings: Settings
    run: Run
    folder: RunFolder
    pool: WorkerPool
    progress: Progress
    # Runs of the same command that its verdicts draw on too.
    earlier: Sequence[Run] = ()

    def save(self, with_files: bool = False) -> None:
        self.folder.save(self.run, with_files)

    @contextlib.contextmanager
    def beside(self, command: str, out: Path | None) -> Iterator["Session"]:
        """A second run, which shares the workers."""
        with _session(
            command, dataclasses.replace(self.settings, out=out), self.pool, self.progress
        ) as session:
            yield session


@contextlib.contextmanager
def open_session(command: str, settings: Settings) -> Iterator[Session]:
    forks = sys.platform == "linux" and settings.device == ("cpu",) and not machine.torch_has_gpu()
    with (
        contextlib.nullcontext()
        if settings.cache or settings.cold
        else user_cache.in_use() as home,
        WorkerPool(Caches(settings.cache, home, settings.prefers_warm), forks) as pool,
        Progress(settings.progress, settings.started) as progress,
        _session(command, settings, pool, progress) as session,
    ):
        yield session


@contextlib.contextmanager
def _session(
    command: str, settings: Settings, pool: WorkerPool, progress: Progress
) -> Iterator[Session]:
    run = Run(command=command, environment=_environment(settings), results=[])
    with RunFolder(settings.out) as folder:
        try:
            yield (session := Session(settings, run, folder, pool, progress))
        except KeyboardInterrupt:
            raise Interrupted(run) from None
        run.complete, run.verdicts = True, verdicts(run, session.earlier)
        folder.save(run)


def _environment(settings: Settings) -> dict[str, object]:
    recorded = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    for name in ("out", "progress", "seed", "resume", "shard", "started", "cold", "prefers_warm"):
        del recorded[name]
    recorded["devices"], recorded["memory_gb"] = recorded.pop("device"), recorded.pop("memory")
    recorded["params"] = redact_settings(settings.params)
    if stamps := file_stamps(settings.paths):
        recorded["files"] = stamps
    recorded["cache"] = "kept" if settings.keeps_caches else "cold" if settings.cold else "machine"
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": machine.versions(path_packages()),
        "packages": {p.compiler: list(p.packages) for p in known_paths().values() if p.packages},
        "hardware": machine.hardware(),
        "settings": msgspec.json.decode(msgspec.json.encode(recorded, enc_hook=repr)),
        "allocator": dict(ALLOCATOR_SETTINGS),
        "seed": settings.seed,
    } | ({"variables": redact_settings(variables)} if (variables := compiler_variables()) else {})
