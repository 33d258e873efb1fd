"""Stored runs: their JSON, and opening one, whichever release wrote it."""

import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from crosspath.base.errors import CrosspathError
from crosspath.base.files import read_json, refuse_newer_format
from crosspath.base.notices import Notice
from crosspath.base.secrets import redact, redact_command, redact_command_line, redact_settings
from crosspath.base.text import CONTROL
from crosspath.commands import COMMANDS
from crosspath.records.measurements import RunResult
from crosspath.records.row import Result, key_types, records_of
from crosspath.records.run import FORMAT, Run

RUN_FILE = "run.json"
DEFAULT_ROOT = Path(".crosspath/runs")
MOST_MEGABYTES = 512
_LIST_OF_NUMBERS = re.compile(r"\[\n[\d\s,.e+-]+\]")
_HINT = "Name a folder that --out wrote, or a file of --format json."
_PACKAGES_BEFORE_THEY_WERE_STORED = {"onnx": ["onnxruntime"], "xla": ["jax"]}
# A run as a record, or the path where it is stored.
Source = Run | str | os.PathLike[str]


class _Gpu(TypedDict):
    name: str


class _Hardware(TypedDict, total=False):
    cpu: str
    memory_bytes: int
    gpus: list[_Gpu]
    used: dict[str, str]


class _Watch(TypedDict, total=False):
    command: list[str] | None


class _Environment(TypedDict, total=False):
    """The parts that reports rely on."""

    started: str
    versions: dict[str, str]
    packages: dict[str, list[str]]
    hardware: _Hardware
    settings: dict[str, Any]
    variables: dict[str, str]
    watch: _Watch


def new_run_folder() -> Path:
    return DEFAULT_ROOT / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def latest_run() -> Path:
    files = [*DEFAULT_ROOT.glob(f"*/{RUN_FILE}"), *DEFAULT_ROOT.glob(f"*/*/{RUN_FILE}")]
    runs = sorted(files, key=lambda file: file.stat().st_mtime_ns)
    if not runs:
        raise CrosspathError(
            f"there is no stored run in {DEFAULT_ROOT}.",
            "Name a run's folder, or make one with `crosspath run MODEL`.",
        )
    return DEFAULT_ROOT / runs[-1].relative_to(DEFAULT_ROOT).parts[0]


def to_json(run: Run, **more: Any) -> str:
    """Strict JSON: a NaN or an infinity becomes null, and an object of the user's its repr."""
    plain = vars(run) | {"results": [row.flat() for row in run.results]} | more
    text = msgspec.json.format(msgspec.json.encode(plain, enc_hook=repr), indent=1).decode()
    text = CONTROL.sub(
        lambda found: found[0] if found[0] == "\n" else f"\\u{ord(found[0]):04x}", redact(text)
    )
    return _LIST_OF_NUMBERS.sub(lambda found: "".join(found[0].split()), text) + "\n"


def load(path: str | os.PathLike[str]) -> Run:
    """Opens a stored run, given its folder or its JSON file."""
    run, *more = load_all(path)
    if more:
        raise CrosspathError(
            f"{path} holds {len(more) + 1} runs, and one is needed here.",
            "Name one run's own folder or file. `crosspath report` shows them all.",
        )
    return run


def load_all(source: Source) -> list[Run]:
    """Also opens a folder whose sub-folders are runs, and a file that holds a list of runs."""
    if isinstance(source, Run):
        return [source]
    path = Path(source)
    files = [path / RUN_FILE if path.is_dir() else path]
    if path.is_dir() and not files[0].exists():
        files = sorted(path.glob(f"*/{RUN_FILE}"), key=_in_natural_order)
    runs = [run for file in files if file.exists() for run in _read(file)]
    if not runs:
        raise CrosspathError(f"there is no stored run at {source}.", _HINT)
    return runs


def _in_natural_order(file: Path) -> str:
    """So that shard-2 comes before shard-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), file.parent.name)


def _read(file: Path) -> list[Run]:
    try:
        stored = read_json(file, MOST_MEGABYTES)
        return [_convert(file, one) for one in (stored if isinstance(stored, list) else [stored])]
    except (ValueError, msgspec.ValidationError) as error:
        raise CrosspathError(f"{file} is not a whole crosspath run: {error}.", _HINT) from error


def _convert(file: Path, stored: Any) -> Run:
    if isinstance(stored, dict) and "results" in stored:  # others' files have a `format` too
        refuse_newer_format(file, stored, FORMAT)
    run = msgspec.convert(stored, Run)
    command = COMMANDS.get(run.command)
    if not (command and command.row):
        raise ValueError(f"it is from the unknown command {run.command!r}")
    msgspec.convert(run.environment, _Environment)
    run.results = [_upgraded(_row(row, command.row_type)) for row in run.results]
    for row in run.results:
        if row.input_shapes is None:  # it was stored before rows had all of their workload's key
            row.submodule = row.submodule or run.environment.get("settings", {}).get("submodule")
            if tokens := getattr(row, "tokens", None):
                row.new_tokens = len(tokens[0])
    if "versions" in run.environment:
        run.environment.setdefault("packages", _PACKAGES_BEFORE_THEY_WERE_STORED)
    _redact_older(run)
    return run


def _row(stored: Any, kind: type[Result]) -> Result:
    def nested(flat: Any, kind: type[Result]) -> Any:
        """Each record is handed all the keys, and takes its own."""
        if not isinstance(flat, dict):
            return flat
        given = flat | dict.fromkeys(records_of(kind), flat)
        if "rows" in key_types(kind) and isinstance(flat.get("rows"), list):
            given["rows"] = [nested(row, RunResult) for row in flat["rows"]]
        return given

    return msgspec.convert(nested(stored, kind), kind)


def _redact_older(run: Run) -> None:
    """Earlier releases stored these as given. They have to match today's, and not be shown."""
    settings, watched = (run.environment.get(key, {}) for key in ("settings", "watch"))
    if isinstance(settings.get("params"), dict):
        settings["params"] = redact_settings(settings["params"])
    if watched.get("command"):
        watched["command"] = redact_command(watched["command"])
    for row in run.results:
        row.params = redact_settings(row.params)
        row.model = redact_command_line(row.model) if watched else row.model


def _upgraded(row: Result) -> Result:
    """Rows from before `compiler` and `notices` have these facts only in their text."""
    if not row.compiler:
        row.compiler = re.split(r"[:+ ]", row.path)[0]
        if any(warning.startswith("disturbed") for warning in row.warnings):
            row.notices.append(Notice("disturbed"))
        if (basis := getattr(row, "memory_basis", None) or "").startswith("estimate"):
            row.notices.append(Notice("memory-estimated", {"basis": basis}))
        for nested in getattr(row, "rows", ()):
            _upgraded(nested)
    return row
