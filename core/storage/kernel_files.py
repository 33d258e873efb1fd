"""The ordinary files that commands write beside run.json."""

import re
from pathlib import PurePosixPath

from crosspath.base.records import Run

FOLDER = "kernels"
_LONGEST_NAME = 120


def kernel_files(run: Run) -> dict[PurePosixPath, str]:
    """Text by path: scripts, and code as kernels/MODEL/DEVICE/PATH/NAME."""
    scripted = (row for row in run.results if getattr(row, "script_file", None))
    files = {PurePosixPath(_safe(row.script_file)): row.script for row in scripted}
    folders: set[PurePosixPath] = set()
    for row in run.results if run.command in ("kernels", "fusion") else ():
        folder = PurePosixPath(FOLDER, *map(_safe, (row.model, row.device, row.path)))
        while folder in folders:  # two models whose names differ only in odd characters
            folder = folder.with_name(f"{folder.name}+")
        folders.add(folder)
        files |= {folder / _safe(name): text for name, text in row.files.items()}
    return files


def _safe(name: str) -> str:
    """A stored run may come from anywhere, so no name in it can lead out of the folder."""
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[-_LONGEST_NAME:].lstrip(".") or "_"
