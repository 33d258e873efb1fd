"""Numbers and keys as people read them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from crosspath.base import stats
from crosspath.base.records import Interval, Result, Run, RunResult
from crosspath.base.text import assignments
from crosspath.reports.document import Block, Bullets, Paragraph, Table

MISSING = "–"
OVERLAPPED = "* Compiled beside other paths; --jobs 1 gives clean times."
COSTS = {
    "resumed": "tracing resumes after it, in a new graph",
    "rest_skipped": "the rest of {} is skipped, and runs in eager",
    "nothing_compiled": "nothing in {} is compiled",
}
Row = TypeVar("Row", bound=Result)


def significant(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def latency(interval: Interval | None) -> str:
    if interval is None:
        return MISSING
    reach = max(interval.high - interval.median, interval.median - interval.low) / interval.median
    if not stats.is_steady(interval):
        return f"{significant(interval.low)}–{significant(interval.high)}"
    return f"{significant(interval.median)} ±{max(reach, 0.01):.0%}"


def is_comparable(row: RunResult) -> bool:
    """With one of its cores taken, a pool of spinning threads can lose a factor of ten."""
    return row.latency_ms is not None and stats.is_steady(row.latency_ms) and not row.disturbed


def speed_of(row: RunResult) -> str:
    """Against eager. A run from an earlier release can hold a ratio that was disturbed."""
    return speed(row.speedup if is_comparable(row) else None)


def speed(ratio: Interval | None) -> str:
    if ratio is None:
        return MISSING
    return "tie" if stats.verdict(ratio) == "tie" else f"{ratio.median:.2f}×"


def seconds(value: float) -> str:
    return f"{value:.0f} s" if value >= 99.95 else f"{value:.1f} s"


def size(count: int | None) -> str:
    if count is None:
        return MISSING
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * scale:
            return f"{count / scale:.{1 if count < 9.95 * scale else 0}f} {unit}"
    return f"{count} B"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def first_of(items: Sequence[str], most: int, rest: str = "and {} more") -> Bullets:
    return Bullets([*items[:most], *([rest.format(len(items) - most)] if items[most:] else [])])


def without_empty_columns(table: Table, always: int = 0) -> Table:
    """The first `always` columns stay, even with no figure in them."""
    shown = [
        column
        for column in range(len(table.header))
        if column < always or any(row[column] != MISSING for row in table.rows)
    ]
    header, layout, *rows = (
        [r[i] for i in shown] for r in (table.header, table.layout, *table.rows)
    )
    return Table(header, rows, "".join(layout))


def by_workload(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Rows that belong in one table, under its title."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        model = f"{row.model} ({assignments(row.params)})" if row.params else row.model
        dtype = row.workload.precision
        dtype += ", forward and backward" if row.train else ""
        dtype += f", {row.quantize}" if row.quantize and not isinstance(row, RunResult) else ""
        dtype += f", {row.ranks} ranks" if row.ranks > 1 else ""
        relation = "generated for" if getattr(row, "generated_only", False) else "on"
        groups.setdefault(
            f"{model} {relation} {row.device}, {dtype}".removesuffix(", "), []
        ).append(row)
    return groups


def remarks(rows: Sequence[Result], texts: Mapping[str, Iterable[str]]) -> Bullets:
    """Each remark once, with the paths that it holds for unless that is all of them."""
    paths_of: dict[str, list[str]] = {}
    for path, remarked in texts.items():
        for text in dict.fromkeys(remarked):
            paths_of.setdefault(text, []).append(path)
    general = [text for text, paths in paths_of.items() if len(paths) == len(rows)]
    particular = [f"{', '.join(p)}: {text}" for text, p in paths_of.items() if text not in general]
    return Bullets([*map(capitalised, general), *particular])


def trial_problem(row: Result) -> str:
    """Why a row does not pass its trials."""
    if failed := None if row.findings else row.notice("trials-failed"):
        return f"not tried on other inputs: {failed.figures['why']}"
    trial = row.findings[0]
    return f"{trial.status} on the trial with {trial.name}: {trial.reason}"


def problem(row: Result) -> str:
    """Why a row is not correct."""
    if row.status == "ok" and not row.passes_trials:
        return trial_problem(row)
    stage = f" in {'our lowering' if row.stage == 'lowering' else row.stage}" if row.stage else ""
    stage = "" if row.status == "unsupported" else stage
    return f"{row.status.replace('_', ' ')}{stage}: {row.reason}"


def any_compile_overlapped(rows: Iterable[RunResult]) -> bool:
    """Whether a table of these rows needs the `OVERLAPPED` footnote."""
    return any(row.compile_s and row.compile_overlapped for row in rows)


def footer(run: Run, packages: Sequence[str]) -> list[Block]:
    hardware, versions = run.environment.get("hardware", {}), run.environment.get("versions", {})
    threads = run.environment.get("settings", {}).get("threads", "?")
    used = [f"{hardware.get('cpu', 'unknown CPU')}, threads: {threads}"]
    if "used" in hardware:
        used[:0] = dict.fromkeys(hardware["used"].values())
    elif any(row.device.startswith("cuda") for row in run.results):
        used[:0] = dict.fromkeys(gpu["name"] for gpu in hardware.get("gpus", []))
    software = ", ".join(f"{name} {versions[name]}" for name in packages if name in versions)
    blocks: list[Block] = [Paragraph("; ".join([*used, software]))]
    if variables := run.environment.get("variables"):
        given = ", ".join(f"{name}={value}" for name, value in variables.items())
        blocks.insert(0, Paragraph(f"The environment sets {given}, which can change results."))
    if not run.complete:
        blocks.insert(0, Paragraph("This run was stopped before it finished."))
    return blocks


def error(value: float | None) -> str:
    if not value:
        return MISSING if value is None else "0"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")


def error_of(row: RunResult) -> str:
    """Against the model as it was written, so that a quantised row never looks the more exact."""
    if row.quantize and row.error is not None:
        return error(row.quantization_error and max(row.quantization_error, row.error))
    return error(row.error)
