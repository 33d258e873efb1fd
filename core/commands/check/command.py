"""`check`: trace, then compare with the baseline or write it."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError, one_of
from crosspath.base.text import assignments
from crosspath.commands.breaks.command import TRACING_OPTIONS, trace
from crosspath.commands.check.changes import entry_for, find_changes
from crosspath.commands.check.records import CheckResult, Gate
from crosspath.engine.command import ModelNames, command
from crosspath.engine.config import find_config
from crosspath.engine.flags import Flag, split_names
from crosspath.engine.jobs import Job, fill
from crosspath.engine.options import MODEL, read_options
from crosspath.engine.session import open_session
from crosspath.records.breaks import Change
from crosspath.records.case import ModelSpec
from crosspath.records.path_info import DEFAULT_PATH
from crosspath.records.run import Run
from crosspath.reports.pages.check import annotations
from crosspath.storage.baseline import (
    BASELINE_FORMAT,
    Baseline,
    BaselineEntry,
    editing,
    read_baseline,
)

GATES = ("export", "kernels")


@command(
    MODEL.plus("inputs", "train"),
    *TRACING_OPTIONS,
    stores=lambda _: False,
    is_gate=True,
    annotations=annotations,
)
def check(
    models: Annotated[
        ModelNames | None, Flag("Default: those in [tool.crosspath].", "MODEL", list[str], "")
    ] = None,
    *,
    update: Annotated[bool, Flag("Write the baseline.")] = False,
    baseline: Annotated[Any, Flag("Default: crosspath-baseline.json.", "FILE", Path)] = None,
    gates: Annotated[
        Any, Flag("Gate these too: export, kernels.", "A,B", list[str], "--gate")
    ] = None,
    **options: Any,
) -> Run:
    """Did this commit add a graph break or a recompile?

    `Run.passed` is the verdict. What is not given here comes from `[tool.crosspath]` in the
    nearest pyproject.toml, and the device is the CPU.
    """
    config = find_config(Path.cwd())
    settings = read_options(config.beneath(options))
    if not (models or config.table.models):
        raise CrosspathError(
            "there is no model to check.",
            'Name one, or list them in pyproject.toml: [tool.crosspath] models = ["net.py"].',
        )
    # A key in the table is meant for the table's models, and may not suit one named here.
    lenient = set(config.table.params) - set(options.get("params") or ())
    if models:
        specs = settings.specs(models, optional=lenient)
    else:
        specs = settings.specs(config.table.models, config.root)
    settings = replace(
        settings, params={k: v for k, v in settings.params.items() if not (models and k in lenient)}
    )
    file = Path(baseline).absolute() if baseline else config.baseline
    chosen = choose_gates(gates or config.table.gates or None)
    known = read_baseline(file) or Baseline(BASELINE_FORMAT, {})
    named = [spec.name for spec in specs] if models else []
    elsewhere = ["--baseline", os.fspath(baseline)] if baseline else []
    flags = [*settings.workload_flags(), *(["--gate", ",".join(chosen)] if gates else [])]
    # By the command line, beyond what pyproject.toml says.
    as_listed = read_options(config.beneath({}))
    is_varied = (settings.workload_flags(), settings.device) != (
        as_listed.workload_flags(),
        as_listed.device,
    )
    flags += [] if settings.device == ("cpu",) else ["--device", ",".join(settings.device)]
    update_with = shlex.join(["crosspath", "check", "--update", *named, *elsewhere, *flags])

    def gate(job: Job[CheckResult]) -> None:
        entry = known.models.get(_key(job, config.root))
        pass_gate(job, config.root, chosen, None if update else entry)
        settle(job.row, entry, update, update_with)

    with open_session("check", settings) as session:
        about = session.run.environment["check"] = {
            "baseline": os.path.relpath(file),
            "root": os.path.relpath(config.root),
            "updated": update,
            "update_with": update_with,
            "stale": [],
        }
        jobs = trace(session, specs, CheckResult, gate)
        rows = [(_key(job, config.root), job.row) for job in jobs]
        for row in (row for _, row in rows if row.status != "ok"):
            settle(row, None, update, update_with)
        is_whole = not (models or settings.shard or any(job.error for job in jobs))
        stale = sorted(known.models.keys() - dict(rows).keys()) if is_whole else []
        # Entries under other settings are some other job's. So is the pruning of plain ones.
        listed = {_name(spec, config.root) for spec in specs}
        unlisted = [key for key in stale if key not in listed and not _has_settings(key)]
        dropped = unlisted if update and not is_varied else []
        if update:
            with editing(file) as written:
                record(written.models, rows)
                for key in dropped:
                    written.models.pop(key, None)
        about["stale"] = [key for key in stale if key not in dropped]
    return session.run


def pass_gate(
    job: Job[CheckResult], root: Path, gates: tuple[str, ...], known: BaselineEntry | None = None
) -> None:
    row = job.row
    fill(row, job.ask(Gate(root, gates, as_built=known is None or known.as_built)))
    if row.counts.compiles is not None or "kernels" in gates:
        row.path = row.compiler = DEFAULT_PATH


def choose_gates(given: Any) -> tuple[str, ...]:
    return tuple(one_of(GATES, gate, "gate") for gate in split_names(given, "--gate"))


def settle(row: CheckResult, known: BaselineEntry | None, update: bool, update_with: str) -> None:
    """Gives a row its changes and its verdict. Updating accepts all that can be written down."""
    row.changes = find_changes(row, known, update_with)
    if update and row.status == "ok":
        accepted = [c for c in row.changes if c.kind != "missing-baseline"]
        row.changes = [replace(change, regression=False) for change in accepted]
        if known is None:
            row.changes.append(Change("recorded", False, "added to the baseline"))
    row.passed = not any(change.regression for change in row.changes)


def record(entries: dict[str, BaselineEntry], rows: Sequence[tuple[str, CheckResult]]) -> None:
    for key, row in rows:
        if row.status == "ok":
            entries[key] = entry_for(row, entries.get(key))


def _key(job: Job[CheckResult], root: Path) -> str:
    """The same for a model however it was spelled, and from whichever folder."""
    name, settings = _name(job.case.spec, root), job.session.settings
    # The dtype counts only if it was asked for: a commit may change the one that is built.
    workload = replace(job.row.workload, dtype=settings.dtype or "")
    device = job.row.device.partition(":")[0]
    variation = [
        device if device != "cpu" else "",
        f"autocast {workload.dtype}" if workload.autocast else workload.dtype,
        "train" if workload.train else workload.quantize,
        settings.inputs and Path(settings.inputs).name,
        workload.params,
        assignments(dict(sorted(settings.compile_options.items()))),
    ]
    return f"{name} ({', '.join(filter(None, variation))})" if any(variation) else name


def _name(spec: ModelSpec, root: Path) -> str:
    if spec.kind not in ("file", "pt2", "captured"):
        return spec.name
    name = os.path.relpath(Path(spec.source).resolve(), root.resolve())
    return name if spec.function == "build" else f"{name}:{spec.function}"


def _has_settings(key: str) -> bool:
    return key.endswith(")")
