"""`check`: trace, then compare with the baseline or write it."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosspath.config import find_config
from crosspath.errors import CrosspathError, one_of
from crosspath.gate.baseline import (
    BASELINE_FORMAT,
    Baseline,
    Entry,
    editing,
    entry_for,
    read_baseline,
)
from crosspath.gate.changes import find_changes
from crosspath.gate.tracing_runs import trace_all
from crosspath.models.workload.recipe import Recipe
from crosspath.records import Change, CheckResult, Run
from crosspath.reports.figures import assignments
from crosspath.session import open_session
from crosspath.settings import Options, Settings, read_options, split_names

GATES = ("export", "kernels")


def check_models(models: Any, update: bool, baseline: Any, gates: Any, options: Options) -> Run:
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
        recipes = settings.recipes(models, optional=lenient)
    else:
        recipes = settings.recipes(config.table.models, config.root)
    settings = replace(
        settings, params={k: v for k, v in settings.params.items() if not (models and k in lenient)}
    )
    file = Path(baseline).absolute() if baseline else config.baseline
    chosen = choose_gates(gates or config.table.gates or None)
    known = read_baseline(file) or Baseline(BASELINE_FORMAT, {})
    named = [recipe.name for recipe in recipes] if models else []
    elsewhere = ["--baseline", os.fspath(baseline)] if baseline else []
    flags = [*settings.workload_flags(), *(["--gate", ",".join(chosen)] if gates else [])]
    flags += [] if settings.devices == ("cpu",) else ["--device", ",".join(settings.devices)]
    update_with = shlex.join(["crosspath", "check", "--update", *named, *elsewhere, *flags])
    with open_session("check", settings) as session:
        trace_all(session, recipes, CheckResult, "check", config.root, chosen)
        by_name = {recipe.name: recipe for recipe in recipes}
        rows = [(_key(by_name[r.model], r, settings, config.root), r) for r in session.run.results]
        stale = (
            []
            if models or settings.shard
            else sorted(known.models.keys() - {key for key, _ in rows})
        )
        # Entries for another device or dtype are some other job's, so they stay.
        dropped = [key for key in stale if update and not _has_settings(key)]
        for key, row in rows:
            settle(row, known.models.get(key), update, update_with)
        if update:
            with editing(file) as written:
                record(written.models, rows)
                for key in dropped:
                    written.models.pop(key, None)
        session.run.environment["check"] = {
            "baseline": os.path.relpath(file),
            "root": os.path.relpath(config.root),
            "updated": update,
            "update_with": update_with,
            "stale": [key for key in stale if key not in dropped],
        }
    return session.run


def choose_gates(given: Any) -> tuple[str, ...]:
    return tuple(one_of(GATES, gate, "gate") for gate in split_names(given, "--gate"))


def settle(row: CheckResult, known: Entry | None, update: bool, update_with: str) -> None:
    """Gives a row its changes and its verdict. Updating accepts all that can be written down."""
    row.changes = find_changes(row, known, update_with)
    if update and row.status == "ok":
        accepted = [c for c in row.changes if c.kind != "missing-baseline"]
        row.changes = [replace(change, regression=False) for change in accepted]
        if known is None:
            row.changes.append(Change("recorded", False, "added to the baseline"))
    row.passed = not any(change.regression for change in row.changes)


def record(entries: dict[str, Entry], rows: Sequence[tuple[str, CheckResult]]) -> None:
    for key, row in rows:
        if row.status == "ok":
            entries[key] = entry_for(row, entries.get(key))


def _key(recipe: Recipe, row: CheckResult, settings: Settings, root: Path) -> str:
    """The same for a model however it was spelled, and from whichever folder."""
    name = recipe.name
    if recipe.kind in ("file", "pt2"):
        name = os.path.relpath(Path(recipe.source).resolve(), root.resolve())
        name += "" if recipe.function == "build" else f":{recipe.function}"
    device = row.device.partition(":")[0]
    variation = [
        device if device != "cpu" else "",
        f"autocast {settings.dtype}" if settings.autocast else settings.dtype,
        "train" if settings.train else settings.quantize,
        settings.inputs and Path(settings.inputs).name,
        assignments(dict(sorted(row.params.items()))),
        assignments(dict(sorted(settings.compile_options.items()))),
    ]
    return f"{name} ({', '.join(filter(None, variation))})" if any(variation) else name


def _has_settings(key: str) -> bool:
    return key.endswith(")")
