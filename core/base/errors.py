"""The error that users see, and how other errors are put into words."""

import difflib
import re
import traceback
from collections.abc import Collection, Iterable

from crosspath.base.frames import file_and_line, library_of, raising_sites
from crosspath.base.secrets import learn_environment, redact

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


class CrosspathError(Exception):
    """Bad input, or no answer at all. `cause` says what is wrong, and `fix` what to do."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}".strip()


class NoCalls(CrosspathError):
    """The model has neither calls of its own nor a size that is swept by default."""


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
    learn_environment()  # before the line is cut, which could leave half of a secret
    lines = redact(_COLOUR_CODE.sub("", str(error))).strip().splitlines() or [""]
    line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    line = " ".join(line.split())
    return line if len(line) <= _LONGEST_MESSAGE else line[:_LONGEST_MESSAGE] + "…"


def describe(error: BaseException) -> str:
    """The error's type and first line, with the user's line that led to it."""
    text = f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
    site = raised_at(error)
    return f"{text} (at {site})" if site else text


def raised_at(error: BaseException) -> str | None:
    """Libraries run code of their own from strings, so a frame with a file comes first."""
    own = raising_sites(error)
    sites = [(file, line) for file, line in own if file != "<string>"] or own
    return file_and_line(sites[-1]) if sites else None


def raised_in(error: BaseException, package: str) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(library_of(frame.filename) == package for frame in frames)


class Unsupported(Exception):
    """Raised by a path that cannot take this model, device or precision. The text says why."""


class UnsupportedDtype(Unsupported):
    """The precision is what it cannot take."""


class PathError(Exception):
    """A failure whose text is already the reason to show."""


def reason_for(error: BaseException) -> str:
    return str(error) if isinstance(error, Unsupported | PathError) else describe(error)


class NotMeasured(Exception):
    """A figure cannot be had on this path. The text says why."""
