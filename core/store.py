"""Run folders: saving a run as it goes, and opening one."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import threading
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Self

import msgspec

from crosspath.errors import CrosspathError
from crosspath.files import read_text, write_atomically, write_new
from crosspath.kernel_files import kernel_files
from crosspath.records import FORMAT, RESULT_TYPES, Run

RUN_FILE = "run.json"
DEFAULT_ROOT = Path(".crosspath/runs")
_LIST_OF_NUMBERS = re.compile(r"\[\n[\d\s,.e+-]+\]")


def new_run_folder() -> Path:
    return DEFAULT_ROOT / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def latest_run() -> Path:
    runs = sorted(DEFAULT_ROOT.glob(f"*/{RUN_FILE}"), key=lambda file: file.stat().st_mtime_ns)
    if not runs:
        raise CrosspathError(
            f"there is no stored run in {DEFAULT_ROOT}.",
            "Name a run's folder, or make one with `crosspath run MODEL`.",
        )
    return runs[-1]


def to_json(run: Run) -> str:
    """Strict JSON: a NaN or an infinity becomes null, and an object of the user's its repr."""
    text = msgspec.json.format(msgspec.json.encode(run, enc_hook=repr), indent=1).decode()
    return _LIST_OF_NUMBERS.sub(lambda found: "".join(found[0].split()), text) + "\n"


def load(path: str | os.PathLike[str]) -> Run:
    """Opens a stored run, given its folder or its JSON file."""
    file = Path(path) / RUN_FILE if Path(path).is_dir() else Path(path)
    hint = "Name a folder that --out wrote, or a file of --format json."
    if not file.is_file():
        raise CrosspathError(f"there is no stored run at {path}.", hint)
    try:
        stored = json.loads(read_text(file))
        version = stored.get("format") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT and "results" in stored:
            raise CrosspathError(
                f"{file} has format {version}, and this crosspath reads up to {FORMAT}.",
                "Upgrade crosspath.",
            )
        run = msgspec.convert(stored, Run)
        if run.command not in RESULT_TYPES:
            raise ValueError(f"it is from the unknown command {run.command!r}")
        run.results = [msgspec.convert(row, RESULT_TYPES[run.command]) for row in run.results]
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CrosspathError(f"{file} is not a whole crosspath run: {error}.", hint) from error
    return run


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
        if self._descriptor is not None:
            os.close(self._descriptor)
        for folder in () if self._saved else self._created:
            with contextlib.suppress(OSError):  # left if anything else came to be in it
                folder.rmdir()

    def save(self, run: Run) -> None:
        if self.folder is None:
            return
        with self._saving:
            if not self._saved:
                self._set_aside_earlier(self.folder)
            write_atomically(self.folder / RUN_FILE, to_json(run))
            self._saved = True
            for name, text in kernel_files(run).items() if run.complete else ():
                write_new(self.folder / name, text)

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
