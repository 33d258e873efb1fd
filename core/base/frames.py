"""Whose code a frame runs. Nothing else decides that, and no folder's name does."""

import functools
import importlib.util
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Literal

# "generated" is a compiler's output, "tooling" a compiler or the standard library, and "hook" the
# part of crosspath that runs inside a compiler.
Owner = Literal["model", "generated", "tooling", "hook", "crosspath"]

_COMPILERS = (
    *("torch", "triton", "jax", "jaxlib", "onnx", "onnx_ir", "onnxscript", "onnxruntime"),
    *("numpy", "sympy"),
)
_TOOLING = re.compile(
    rf"/(site|dist)-packages/({'|'.join(_COMPILERS)})/"
    r"|/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)|\.pyx$"
)
# Inductor names what it generates by a hash, wherever its cache is.
_GENERATED = re.compile(r"/[a-z2-7]{2}/c[a-z2-7]{51}\.py$")
_TYPED_IN = ("<string>", "<stdin>", "<ipython", "<python-input")


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith("<"):
        return "model" if file.startswith(_TYPED_IN) else "tooling"
    if _GENERATED.search(file):
        return "generated"
    if ours := _as_installed(file):
        if ours.parent == Path("crosspath/models"):  # a reference block
            return "model"
        return "hook" if ours.is_relative_to("crosspath/capture") else "crosspath"
    torch = sys.modules.get("torch")  # a build from source lies outside site-packages
    is_torch = torch is not None and file.startswith(f"{torch.__path__[0]}/")
    return "tooling" if is_torch or _TOOLING.search(file) else "model"


def is_model_code(file: str) -> bool:
    return owner_of(file) == "model"


def library_of(file: str) -> str | None:
    """The installed package that a file belongs to. Its user cannot edit it."""
    torch = sys.modules.get("torch")
    if torch is not None and file.startswith(f"{torch.__path__[0]}/"):
        return "torch"
    found = re.search(r".*/(?:site|dist)-packages/(\w+)", file)
    return found[1] if found and not _as_installed(file) else None


def loaded_files() -> list[str]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return [file for file in files if isinstance(file, str)]


def own_files() -> list[str]:
    """Those of the loaded modules that are the user's, or a reference block's."""
    return [file for file in loaded_files() if "-packages/" not in file and is_model_code(file)]


def calling_site() -> tuple[str, int] | None:
    """The innermost line of the model's code that is running now."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_model_code(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return None


def raising_sites(error: BaseException) -> list[tuple[str, int]]:
    """The lines of the model's code that led to it, the innermost last."""
    frames = traceback.extract_tb(error.__traceback__)
    return [(each.filename, each.lineno or 0) for each in frames if is_model_code(each.filename)]


def file_and_line(site: tuple[str, int], root: Path | None = None) -> str:
    return f"{short_path(site[0], root)}:{site[1]}"


def short_path(file: str, root: Path | None = None) -> str:
    """A path that reads the same on another machine: from its package, or from the project."""
    if "-packages/" in file:
        return file.rpartition("-packages/")[2]
    if ours := _as_installed(file):
        return ours.as_posix()
    path, root = Path(os.path.normpath(file)), root or Path.cwd()
    bases = (base for base in (root, root.resolve()) if path.is_relative_to(base))
    return next((path.relative_to(base) for base in bases), path).as_posix()


def _as_installed(file: str) -> Path | None:
    """For a file of ours, its place in the wheel."""
    for package, folder in our_folders().items():
        if file.startswith(folder):
            return Path(package, file.removeprefix(folder))
    return None


@functools.cache
def our_folders() -> dict[str, str]:
    """An editable install leaves these side by side in the clone, under other names."""
    names = [f"crosspath.{name}" for name in ("capture", "models", "paths", "reports")]
    return {name.replace(".", "/"): f"{package_folder(name)}/" for name in (*names, "crosspath")}


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent
