"""The baseline file: the breaks and compiles that a project knows about and tolerates."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from crosspath.base.errors import CrosspathError
from crosspath.base.files import read_json, refuse_newer_format, write_atomically
from crosspath.base.secrets import redact, redact_command_line, redact_settings
from crosspath.records.breaks import BreakCost

BASELINE_FORMAT = 1
MOST_MEGABYTES = 16
_CONFLICT = re.compile(r"(?<![^\r\n])(<{7}|={7}|>{7})(?!\S)")
# In a model's key, such as "net.py (train, size=8 name=x)".
_SETTING = re.compile(r"(?<=[( ])([\w.-]+)=(.*?)(?=,? [\w.-]+=|\)$)")


class KnownBreak(msgspec.Struct, order=True, frozen=True):
    file: str
    function: str
    statement: str
    kind: str
    cost: BreakCost


class BaselineEntry(msgspec.Struct, omit_defaults=True):
    mode: str
    breaks: list[KnownBreak] = []
    # For each FILE:FUNCTION, how many of its statements run ops outside any graph.
    uncompiled: dict[str, int] = {}
    nothing_compiled: bool = False
    at_recompile_limit: list[str] = []
    compiles: int | None = None
    exports: bool | None = None
    kernels: int | None = None
    # For a program: those of `torch.compile`, and the functions that bypass a cache.
    backends: list[str] = []
    uncacheable: list[str] = []
    # Earlier releases compiled the whole of a model that had compiled its own submodules.
    as_built: bool = False


class Baseline(msgspec.Struct, omit_defaults=True):
    format: int
    models: dict[str, BaselineEntry]
    # Written by the pytest plug-in, by test ID.
    tests: dict[str, BaselineEntry] = {}
    # Written by `watch`, by command.
    programs: dict[str, BaselineEntry] = {}


def read_baseline(file: Path) -> Baseline | None:
    """Earlier releases wrote secrets into keys. Those are read as they would be written today."""
    if (stored := _read_as_stored(file)) is None:
        return None

    def setting(found: re.Match[str]) -> str:
        return f"{found[1]}={redact_settings({found[1]: found[2]})[found[1]]}"

    stored.models = {_SETTING.sub(setting, key): entry for key, entry in stored.models.items()}
    stored.programs = {redact_command_line(key): entry for key, entry in stored.programs.items()}
    stored.tests = {redact(key): entry for key, entry in stored.tests.items()}
    return stored


def _read_as_stored(file: Path) -> Baseline | None:
    if not file.exists():
        return None
    try:
        stored = read_json(file, MOST_MEGABYTES)
        refuse_newer_format(file, stored, BASELINE_FORMAT)
        return msgspec.convert(stored, Baseline)
    except (ValueError, msgspec.ValidationError) as error:
        if isinstance(error, json.JSONDecodeError) and (found := _CONFLICT.search(error.doc)):
            line = len(error.doc[: found.end()].splitlines())
            raise CrosspathError(
                f"{file} has a merge conflict, at line {line}.",
                "Keep either side, then run `crosspath check --update`.",
            ) from error
        raise CrosspathError(
            f"{file} is not a crosspath baseline: {error}.",
            "Restore it from version control, or delete it and write it again with --update.",
        ) from error


@contextlib.contextmanager
def editing(file: Path) -> Iterator[Baseline]:
    """Reads, lets the caller change it, and writes, under a lock: xdist's workers share it."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(file.parent, os.O_RDONLY)
    except OSError as error:
        raise CrosspathError(f"{file} cannot be written: {error.strerror}.") from error
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock
            fcntl.flock(folder, fcntl.LOCK_EX)
        before = _read_as_stored(file)
        baseline = read_baseline(file) or Baseline(BASELINE_FORMAT, {})
        yield baseline
        if baseline != before:
            plain = msgspec.to_builtins(baseline, order="deterministic")
            write_atomically(file, redact(json.dumps(plain, indent=2, ensure_ascii=False)) + "\n")
    finally:
        os.close(folder)
