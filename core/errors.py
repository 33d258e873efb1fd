"""The error that users see, and how other errors are put into words."""

import difflib
import functools
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path

_LONGEST_MESSAGE = 300
# What people type for a choice whose name looks nothing like it.
_OTHER_NAMES = {
    "gpu": "cuda",
    "jax": "xla",
    "md": "markdown",
    "onnxruntime": "onnx",
    "ort": "onnx",
}
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_COMPILERS = ("torch", "jax", "jaxlib", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "sympy")
_TOOLING = re.compile(rf"/(site|dist)-packages/({'|'.join(_COMPILERS)})/")
# Inductor names what it generates by a hash, wherever its cache is.
_GENERATED = re.compile(r"/[a-z2-7]{2}/c[a-z2-7]{51}\.py$")
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")


class CrosspathError(Exception):
    """Bad input, or no answer at all. `cause` says what is wrong, and `fix` what to do."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}".strip()


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append for a near miss, or nothing."""
    meant = _OTHER_NAMES.get(word.lower(), word.lower())
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(meant, by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def one_of(choices: Collection[str], name: str, kind: str) -> str:
    """Returns `name`, or refuses it with the nearest of the choices."""
    if name not in choices:
        raise CrosspathError(
            f"there is no {kind} {name!r}.{suggest(str(name), choices)}",
            f"The {kind}s are: {', '.join(choices)}.",
        )
    return name


def first_line(error: BaseException | str) -> str:
    lines = _COLOUR_CODE.sub("", str(error)).strip().splitlines() or [""]
    line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    line = " ".join(line.split())
    return line if len(line) <= _LONGEST_MESSAGE else line[:_LONGEST_MESSAGE] + "…"


def describe(error: BaseException) -> str:
    """The error's type and first line, with the user's line that led to it."""
    text = f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
    site = raised_at(error)
    return f"{text} (at {site})" if site else text


def raised_at(error: BaseException) -> str | None:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_model_code(frame.filename):
            return f"{short_path(frame.filename)}:{frame.lineno}"
    return None


def calling_site() -> tuple[str, int] | None:
    """The innermost line of the model's code that is running now."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_model_code(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return None


@functools.cache
def is_model_code(file: str) -> bool:
    """False for the compilers, the standard library and crosspath's own machinery."""
    if file.startswith("<"):
        return file.startswith(("<string>", "<stdin>", "<ipython", "<python-input"))
    if _TOOLING.search(file) or _STANDARD_LIBRARY.search(file) or file.endswith(".pyx"):
        return False
    if _GENERATED.search(file):
        return False
    for name in ("torch", "crosspath"):
        if (package := sys.modules.get(name)) and file.startswith(f"{package.__path__[0]}/"):
            return name == "crosspath" and Path(file).parent.name == "models"
    return True


def short_path(file: str, root: Path | None = None) -> str:
    """A path that reads the same on another machine: from its package, or from the project."""
    _, marker, inside = file.rpartition("-packages/")
    if marker:
        return inside
    file, root = os.path.normpath(file), root or Path.cwd()
    ours = Path(__file__).parent.parent
    for base in (ours,) if file.startswith(f"{ours}/crosspath/") else (root, root.resolve()):
        if Path(file).is_relative_to(base):
            return Path(file).relative_to(base).as_posix()
    return file
