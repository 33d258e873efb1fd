"""Files that are slow to make, and that several workers may want."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path


def made_once(file: Path, make: Callable[[Path], object]) -> Path:
    """The file has its folder to itself, which appears whole or not at all."""
    if not file.exists():
        file.parent.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent.parent) as aside:
            (folder := Path(aside, "made")).mkdir()
            make(folder / file.name)
            with contextlib.suppress(OSError):  # another worker was first
                folder.rename(file.parent)
    return file
