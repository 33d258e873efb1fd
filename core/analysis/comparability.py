"""Whether rows from different runs can fairly be set beside each other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from crosspath.base import stats
from crosspath.base.text import assignments
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run


@dataclass(frozen=True, eq=False)
class RowInRun:
    """A row, with the run that says where it was made."""

    run: Run
    row: Any


def hardware_name(environment: Mapping[str, Any], device: str) -> str:
    hardware = environment.get("hardware", {})
    if device == "cpu":
        return hardware.get("cpu", "unknown CPU")
    if used := hardware.get("used", {}).get(device):
        return used
    names = dict.fromkeys(gpu["name"] for gpu in hardware.get("gpus", []))
    return " or ".join(names) if names and device.startswith("cuda") else device


def differences(entries: Mapping[str, RowInRun]) -> Iterator[str]:
    """A sentence for each way in which these rows, by label, were not given the same task."""
    facts = {label: _task(entry) | _software(entry) for label, entry in entries.items()}
    of_a_run = {"threads", "model"}.union(*map(_software, entries.values()))
    model = next(iter(entries.values())).row.model
    for name in dict.fromkeys(name for known in facts.values() for name in known):
        values = {label: known[name] for label, known in facts.items() if name in known}
        if len(set(values.values())) > 1:
            said = ", ".join(f"{label}: {value}" for label, value in values.items())
            subject = "The runs" if name in of_a_run else f"Runs of {model}"
            yield f"{subject} differ in {name} ({said})."


def unlike_for_timing(old: RowInRun, new: RowInRun) -> list[str]:
    """What rules out blaming a change of latency on the code.

    New weights, options or versions do not: a commit can bring those.
    """
    before, after = (
        _conditions(entry) | {"hardware": hardware_name(entry.run.environment, entry.row.device)}
        for entry in (old, new)
    )
    names = sorted(before.keys() & after, key=["hardware", *before].index)
    return [name for name in names if before[name] != after[name]]


def _conditions(entry: RowInRun) -> dict[str, str]:
    threads = entry.run.environment.get("settings", {}).get("threads")
    on_cpu = {"threads": str(threads)} if threads and entry.row.device == "cpu" else {}
    return on_cpu | entry.row.workload.traits()


def _task(entry: RowInRun) -> dict[str, str]:
    row, settings = entry.row, entry.run.environment.get("settings", {})
    facts = {
        "mode": row.mode,
        "weights or inputs": row.fingerprint,
        "compile options": assignments(row.options) or "none",
        "--tolerance": settings.get("tolerance") or "default",
    }
    known = {name: str(value) for name, value in facts.items() if value}
    return {"model": row.model} | _conditions(entry) | known


def _software(entry: RowInRun) -> dict[str, str]:
    versions = entry.run.environment.get("versions", {})
    own = entry.run.environment.get("packages", {}).get(entry.row.compiler, ())
    return {name: versions[name] for name in ("torch", *own) if name in versions}


def is_comparable(row: RunResult) -> bool:
    """With one of its cores taken, a pool of spinning threads can lose a factor of ten."""
    return (
        row.timing.latency_ms is not None
        and stats.is_steady(row.timing.latency_ms)
        and not row.disturbed
    )
