"""The files that went into a model, by which `--resume` and `--against` know it."""

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crosspath.base.files import stamp
from crosspath.base.frames import is_model_code, loaded_files, own_files
from crosspath.records.artifacts import ModelInfo
from crosspath.records.case import ModelSpec

_WEIGHTS = (".pt", ".pth", ".pt2", ".bin", ".ckpt", ".safetensors", ".npy", ".npz")
_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib)$")
_opened: set[str] = set()


def note_opened_files() -> None:
    _opened.clear()
    _listen()


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed, so this is for workers that time no path."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path):
            with contextlib.suppress(OSError):  # the working folder may be gone
                _opened.add(os.path.abspath(arguments[0]))  # noqa: PTH100

    sys.addaudithook(hear)


def record_sources(model: ModelInfo, spec: ModelSpec) -> None:
    """Installed packages go by their versions instead."""
    mapped = [file for file in _mapped_files() if "-packages/" not in file]
    model.libraries = [file for file in mapped if _LIBRARY.search(file)]
    files = [*own_files(), *_named_files(spec)]
    if spec.kind in ("file", "module"):
        folders = (Path.cwd(), Path(spec.import_path[0]))
        files += (f for f in sorted({*_opened, *mapped}) if _is_users_data(Path(f), folders))
    model.sources = {os.path.relpath(file): stamp(file) for file in files}
    installed = (re.match(r".*/(site|dist)-packages/[^/]+", file) for file in loaded_files())
    model.packages = sorted({found[0] for found in installed if found})


def _named_files(spec: ModelSpec) -> Iterator[str]:
    if spec.inputs_file:
        yield spec.inputs_file
    if spec.kind in ("pt2", "captured", "hf") and (source := Path(spec.source)).is_absolute():
        yield spec.source
        yield from (str(file) for file in sorted(source.glob("*")) if file.is_file())


def _is_users_data(file: Path, folders: tuple[Path, ...]) -> bool:
    name = str(file)
    if "-packages/" in name or file.suffix in (".py", ".pyc") or not is_model_code(name):
        return False
    inside = [file.relative_to(folder) for folder in folders if file.is_relative_to(folder)]
    # Run from the home folder, the hidden ones hold the libraries' caches.
    is_near = any(not part.parts[0].startswith(".") for part in inside if part.parts)
    is_scratch = file.is_relative_to(tempfile.gettempdir())
    return (is_near or file.suffix in _WEIGHTS) and not is_scratch and os.path.isfile(file)  # noqa: PTH113


def _mapped_files() -> list[str]:
    """Native code opens libraries and safetensors files with no event that Python can hear."""
    with contextlib.suppress(OSError), Path("/proc/self/maps").open(errors="replace") as maps:
        return sorted({line[line.index("/") :].rstrip("\n") for line in maps if "/" in line})
    return []
