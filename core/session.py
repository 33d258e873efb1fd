"""What every command sets up: a run to fill, a folder to save it in, workers and progress."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from crosspath import machine
from crosspath.progress import Progress
from crosspath.records import Run
from crosspath.settings import Settings
from crosspath.store import RunFolder
from crosspath.workers.crew import ALLOCATOR_SETTINGS, Crew


@dataclass
class Session:
    settings: Settings
    run: Run
    folder: RunFolder
    crew: Crew
    progress: Progress

    def save(self) -> None:
        self.folder.save(self.run)


@contextlib.contextmanager
def open_session(command: str, settings: Settings) -> Iterator[Session]:
    settings.refuse_clash(command)
    run = Run(command=command, environment=_environment(settings), results=[])
    with (
        RunFolder(settings.out) as folder,
        Crew(settings) as crew,
        Progress(settings.progress, settings.started) as progress,
    ):
        session = Session(settings, run, folder, crew, progress)
        yield session
        run.complete = True
        session.save()


def _environment(settings: Settings) -> dict[str, object]:
    recorded = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    for name in ("out", "progress", "seed", "resume", "shard", "started"):
        del recorded[name]
    recorded["cache"] = "kept" if settings.cache else "cold"
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": machine.versions(),
        "hardware": machine.hardware(),
        "settings": msgspec.json.decode(msgspec.json.encode(recorded, enc_hook=repr)),
        "allocator": dict(ALLOCATOR_SETTINGS),
        "seed": settings.seed,
    }
