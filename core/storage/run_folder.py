"""Saving a run as it goes, with the ordinary files that lie beside run.json."""

import contextlib
import fcntl
import os
import re
import secrets
import threading
from datetime import UTC, datetime
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Self

from crosspath.base.errors import CrosspathError
from crosspath.base.files import write_atomically, write_new
from crosspath.base.secrets import redact
from crosspath.records.run import Run
from crosspath.storage.runs import (
    RUN_FILE,
    load,
    to_json,
)

FOLDER = "kernels"
_LONGEST_NAME = 120


def kernel_files(run: Run) -> dict[PurePosixPath, str]:
    """Text by path: scripts, and code as kernels/MODEL/DEVICE/PATH/NAME."""
    scripted = (row for row in run.results if getattr(row, "script_file", None))
    files = {PurePosixPath(_safe(row.script_file)): row.script for row in scripted}
    folders: set[PurePosixPath] = set()
    if run.command in ("kernels", "fusion"):
        for row in run.results:
            folder = PurePosixPath(FOLDER, *map(_safe, (row.model, row.device, row.path)))
            while folder in folders:  # two models whose names differ only in odd characters
                folder = folder.with_name(f"{folder.name}+")
            folders.add(folder)
            files |= {folder / _safe(name): text for name, text in row.files.items()}
    return files


def _safe(name: str) -> str:
    """A stored run may come from anywhere, so no name in it can lead out of the folder."""
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[-_LONGEST_NAME:].lstrip(".") or "_"


class RunFolder:
    """Holds a folder for one run, so that two never write there at once. None saves nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._saving = threading.Lock()
        self._created: list[Path] = []
        self._earlier_files: list[PurePosixPath] = []
        self._saved = False
        self._descriptor: int | None = None

    def __enter__(self) -> Self:
        if self.folder is not None:
            try:
                self._claim(self.folder)
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        if not self._saved:
            for folder in self._created:
                with contextlib.suppress(OSError):  # left if anything else came to be in it
                    folder.rmdir()
        if self._descriptor is not None:
            os.close(self._descriptor)

    def save(self, run: Run, with_files: bool = False) -> None:
        if self.folder is None:
            return
        with self._saving:
            make_way = None if self._saved else partial(self._set_aside_earlier, self.folder)
            write_atomically(self.folder / RUN_FILE, to_json(run), make_way)
            self._saved = True
            if run.complete or with_files:
                for name, text in kernel_files(run).items():
                    write_new(self.folder / name, redact(text))

    def _claim(self, folder: Path) -> None:
        try:
            self._created = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(folder, os.O_RDONLY)
            probe = folder / f".{secrets.token_hex(4)}.partial"
            probe.touch(exist_ok=False)
            probe.unlink()
        except OSError as error:
            why = "it is a file" if folder.is_file() else error.strerror
            raise CrosspathError(
                f"the run cannot be saved in {folder}: {why}.", "Give --out a writable folder."
            ) from error
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            self._created = []  # the other run has the folder now, though it may still be empty
            raise CrosspathError(
                f"another run is writing to {folder}.", "Wait for it, or give --out another folder."
            ) from error
        except OSError:
            pass  # some network file systems cannot lock; each save is atomic all the same
        if (folder / RUN_FILE).exists():
            try:
                self._earlier_files = list(kernel_files(load(folder / RUN_FILE)))
            except CrosspathError as error:
                raise CrosspathError(
                    f"{folder / RUN_FILE} exists, and is not a run that this crosspath can read.",
                    "It was left alone. Give --out another folder.",
                ) from error

    def _set_aside_earlier(self, folder: Path) -> None:
        file = folder / RUN_FILE
        if not file.exists():
            return
        written = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        earlier = folder / "earlier" / f"{written:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        earlier.parent.mkdir(exist_ok=True)
        for name in self._earlier_files:
            if (folder / name).is_file():
                os.renames(folder / name, earlier / name)
        file.rename(earlier.with_suffix(".json"))
