"""Reading and writing files that people keep."""

import contextlib
import hashlib
import io
import json
import os
import secrets
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError

_LARGEST_HASHED_BYTES = 64 * 10**6


def write_atomically(file: Path, text: str, make_way: Callable[[], None] | None = None) -> None:
    """A reader sees the old content or the new, whenever we are stopped.

    `make_way` is called once the new content is safely on the disk.
    """
    file = file.resolve()  # through a link, not over it
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x", encoding="utf-8", errors="replace", newline="") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        if make_way:
            make_way()
        partial.replace(file)
    except OSError as error:
        raise CrosspathError(
            f"{file} could not be written: {error.strerror}.",
            "Check that the folder exists, is writable and has room.",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_new(file: Path, text: str) -> None:
    """Never over a file that says something else."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        is_taken = file.is_symlink() or (file.exists() and file.read_bytes() != text.encode())
    except OSError as error:
        raise CrosspathError(f"{file} could not be written: {error.strerror}.") from error
    if is_taken:
        raise CrosspathError(
            f"{file} exists, and crosspath did not write it.",
            "It was left alone, and run.json is saved. Give --out another folder.",
        )
    write_atomically(file, text)


def read_json(file: Path, most_megabytes: int) -> Any:
    """Raises ValueError if it is not JSON."""
    data = _read(file, most_megabytes)
    if not data.strip():
        raise ValueError("it is empty")
    return _parse(file, lambda: json.loads(data))


def read_toml(file: Path, most_megabytes: int) -> Any:
    """Raises ValueError if it is not TOML."""
    data = _read(file, most_megabytes)
    return _parse(
        file, lambda: tomllib.loads(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read())
    )


def digest(file: str) -> str | None:
    with contextlib.suppress(OSError), Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    return None


def stamp(path: str) -> str | None:
    """Changes when a file does, or a folder's list of files. Weights are too large to hash."""
    with contextlib.suppress(OSError):
        if Path(path).is_dir():
            names = sorted(file.name for file in Path(path).iterdir() if file.is_file())
            return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]
        if (about := Path(path).stat()).st_size > _LARGEST_HASHED_BYTES:
            return f"{about.st_size} bytes at {about.st_mtime_ns}"
    return digest(path)


def refuse_newer_format(file: Path, stored: Any, newest: int) -> None:
    version = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > newest:
        raise CrosspathError(
            f"{file} has format {version}, and this crosspath reads up to {newest}.",
            "Upgrade crosspath.",
        )


def _read(file: Path, most_megabytes: int) -> bytes:
    try:
        if not file.is_file():  # a pipe or a device has no size, and may never end
            raise CrosspathError(f"{file} is not an ordinary file.", "Name a file.")
        if (size := file.stat().st_size) > most_megabytes * 1_000_000:
            raise CrosspathError(
                f"{file} has {size:,} bytes, and the limit for such a file is {most_megabytes} MB.",
                "Check that it is the right file, or split it.",
            )
        return file.read_bytes()
    except OSError as error:
        raise CrosspathError(f"{file} could not be read: {error.strerror}.") from error


def _parse(file: Path, loads: Callable[[], Any]) -> Any:
    try:
        return loads()
    except RecursionError:
        raise CrosspathError(
            f"{file} is nested too deeply.", "Check that it is the right file."
        ) from None
    except UnicodeDecodeError as error:
        cause = f"{file} is not {error.encoding.upper()} text, or is cut short."
        raise CrosspathError(cause, "Save it whole, as UTF-8.") from error


def build_once(file: Path, make: Callable[[Path], object]) -> Path:
    """The file has its folder to itself, which appears whole or not at all."""
    if not file.exists():
        file.parent.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent.parent) as aside:
            (folder := Path(aside, "made")).mkdir()
            make(folder / file.name)
            with contextlib.suppress(OSError):  # another worker was first
                folder.rename(file.parent)
    return file
