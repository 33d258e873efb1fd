"""Several runs in one report: shards joined, and machines side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from crosspath.analysis import comparability
from crosspath.analysis.comparability import RowInRun, is_comparable
from crosspath.base.text import listing
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.reports.document import Block, Bullets, Heading, Paragraph, Table
from crosspath.reports.formatting import MISSING, latency, speed_of


@dataclass
class Column:
    """What one run timed on one device."""

    label: str
    run: Run
    device: str
    rows: list[RunResult]

    @property
    def hardware(self) -> str:
        return comparability.hardware_name(self.run.environment, self.device)


def join_shards(runs: Sequence[Run]) -> list[Run]:
    """Runs of one command on one kind of machine become one, unless they share a workload."""
    joined: list[Run] = []
    for run in runs:
        suite = next((other for other in joined if _are_shards(other, run)), None)
        if suite:
            suite.results += run.results
            suite.verdicts = [*suite.verdicts, *run.verdicts]
            suite.complete &= run.complete
        else:
            joined.append(replace(run, results=list(run.results)))
    return joined


def _are_shards(first: Run, second: Run) -> bool:
    models, devices = (
        [{getattr(row, name) for row in run.results} for run in (first, second)]
        for name in ("model", "device")
    )
    return (
        first.command == second.command
        and first.command != "diff"
        and _machine_kind(first) == _machine_kind(second)
        and first.environment.get("check") == second.environment.get("check")
        and devices[0] == devices[1]
        and models[0].isdisjoint(models[1])
    )


def _machine_kind(run: Run) -> list[Any]:
    environment = run.environment
    return [
        *(comparability.hardware_name(environment, device) for device in ("cpu", "cuda")),
        environment.get("versions"),
        *(environment.get("settings", {}).get(name) for name in ("threads", "tolerance")),
    ]


def columns(runs: Sequence[Run]) -> list[Column]:
    """Empty unless at least two of these runs, their shards joined, ran paths."""
    found: list[Column] = []
    for run in runs:
        ran = [row for row in run.results if isinstance(row, RunResult) and not row.generated_only]
        for device in dict.fromkeys(row.device for row in ran):
            label = chr(ord("A") + len(found) % 26) + str(len(found) // 26 or "")
            found.append(Column(label, run, device, [row for row in ran if row.device == device]))
    return found if len({id(column.run) for column in found}) > 1 else []


def warnings(sides: Sequence[Column]) -> list[str]:
    held = {column.label: dict.fromkeys(row.model for row in column.rows) for column in sides}
    found = [
        f"The runs differ in their models: {label} has no {listing(absent)}."
        for label, own in held.items()
        if (absent := sorted({model for models in held.values() for model in models} - set(own)))
    ]
    for line in _lines(sides).values():
        found += comparability.differences(line)
    return list(dict.fromkeys(found))


def page(sides: Sequence[Column]) -> list[Block]:
    if not sides:
        return []
    lines = [
        [model, path, *(_cell(line.get(column.label)) for column in sides)]
        for (model, path), line in _lines(sides).items()
    ]
    header = ["model", "path", *(f"{column.label}: {column.device}" for column in sides)]
    return [
        Heading("Side by side: latency in ms, and speed against that run's eager"),
        Table(header, lines, "wl" + "r" * len(sides)),
        Table(("run", "made on"), [[c.label, ", ".join(_about(c))] for c in sides], "lw"),
        Paragraph("These were timed apart, so a difference includes the machines' own."),
        Bullets([f"Warning: {text[0].lower()}{text[1:]}" for text in warnings(sides)]),
    ]


def _lines(sides: Sequence[Column]) -> dict[tuple[str, str], dict[str, RowInRun]]:
    """A model goes by its name alone unless one run holds several forms of it."""
    forms = Counter(
        (column.label, model)
        for column in sides
        for model, _ in {(row.model, row.workload) for row in column.rows}
    )
    ambiguous = {model for (_, model), count in forms.items() if count > 1}
    by_model: dict[str, dict[str, dict[str, RowInRun]]] = {}
    for column in sides:
        for row in column.rows:
            sizes, dtype = row.workload.params, row.dtype
            name = f"{row.model} {sizes} {dtype}" if row.model in ambiguous else row.model
            line = by_model.setdefault(name, {}).setdefault(row.path, {})
            line[column.label] = RowInRun(column.run, row)
    return {(name, path): line for name, paths in by_model.items() for path, line in paths.items()}


def _cell(entry: RowInRun | None) -> str:
    if entry is None:
        return MISSING
    row = entry.row
    if row.status == "ok" and not row.is_correct:
        return f"{row.findings[0].status} on a trial" if row.findings else "no trials"
    if row.status != "ok" or row.latency_ms is None:
        return "not timed" if row.status == "ok" else row.status
    speed = f" ({speed_of(row)})" if row.speedup and is_comparable(row) else ""
    return latency(row.latency_ms) + speed


def _about(column: Column) -> Iterator[str]:
    environment = column.run.environment
    yield column.hardware
    if column.device == "cpu":
        yield f"threads: {environment.get('settings', {}).get('threads', '?')}"
    yield f"torch {environment.get('versions', {}).get('torch', '?')}"
    yield environment.get("started", "at an unknown time")


def labels(sides: Sequence[Column]) -> dict[int, dict[str, str]]:
    """For the formats that programs read: what marks each row, by the row's `id`."""
    warned = " ".join(warnings(sides))
    return {
        id(row): {"run": column.label, "hardware": column.hardware, "across_runs": warned}
        for column in sides
        for row in column.rows
    }
