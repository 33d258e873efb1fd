"""Reading and writing files that people keep."""

import codecs
import os
import secrets
from pathlib import Path

from crosspath.errors import CrosspathError

_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def write_atomically(file: Path, text: str) -> None:
    """A reader sees the old content or the new, whenever we are stopped."""
    file = file.resolve()  # through a link, not over it
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x", encoding="utf-8", errors="replace", newline="") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        raise CrosspathError(
            f"{file} could not be written: {error.strerror}.",
            "Check that the folder exists, is writable and has room.",
        ) from error
    finally:
        if partial.exists():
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


def read_text(file: Path) -> str:
    """The text however an editor saved it: with a BOM, as UTF-16, or with CRLF."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise CrosspathError(f"{file} could not be read: {error.strerror}.") from error
    encoding = next((name for bom, name in _MARKED_ENCODINGS if data.startswith(bom)), "utf-8-sig")
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CrosspathError(f"{file} is not UTF-8 text.", "Save it as UTF-8.") from error
