"""Numbers and keys as people read them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.base.text import assignments, listing, plural, some_of
from crosspath.commands.shapes.records import ShapesResult
from crosspath.records.breaks import GraphBreak
from crosspath.records.checks import CallResult, Status
from crosspath.records.measurements import RunResult
from crosspath.records.row import Result
from crosspath.records.run import Run
from crosspath.reports import notices
from crosspath.reports.document import (
    Block,
    Bullets,
    ByFormat,
    Panel,
    Paragraph,
    Remarks,
    Table,
    Verdict,
)

MISSING = "–"
NOT_DERIVED = "no ratio, break-even or bound: the timing was disturbed"
_OVERLAPPED = "* Compiled beside other paths; --jobs 1 gives clean times."
COSTS = {
    "resumed": "tracing resumes after it, in a new graph",
    "rest_skipped": "the rest of {} is skipped, and runs in eager",
    "nothing_compiled": "nothing in {} is compiled",
}
ON_CALLS: dict[Status, str] = {
    "ok": "is right on",
    "wrong": "is wrong on",
    "imprecise": "is imprecise on",
    "unverified": "could not be verified on",
    "unsupported": "refuses",
    "failed": "fails on",
    "crashed": "crashes on",
    "timeout": "hangs on",
    "not_run": "was not tried on",
}
Row = TypeVar("Row", bound=Result)


def significant(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def latency(interval: Interval | None) -> str:
    if interval is None:
        return MISSING
    reach = max(interval.high - interval.median, interval.median - interval.low) / interval.median
    if not stats.is_steady(interval):
        return f"{significant(interval.low)}–{significant(interval.high)}"
    return f"{significant(interval.median)} ±{max(reach, 0.01):.0%}"


def is_noisy(row: RunResult) -> bool:
    return row.timing.latency_ms is not None and not is_comparable(row)


def speed_of(row: RunResult) -> str:
    """Against eager. A run from an earlier release can hold a ratio that was disturbed."""
    return speed(row.speedups.speedup if is_comparable(row) else None)


def speed(ratio: Interval | None) -> str:
    if ratio is None:
        return MISSING
    return "tie" if stats.verdict(ratio) == "tie" else f"{ratio.median:.2f}×"


def seconds(value: float) -> str:
    return f"{value:.0f} s" if value >= 99.95 else f"{value:.1f} s"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.0%}"


def compile_time(row: RunResult | ShapesResult) -> str:
    """`overlap_footnote` explains its star."""
    took = row.sweep.stall_s if isinstance(row, ShapesResult) else row.compilation.compile_s
    if not took:
        return MISSING
    return f"{seconds(took)}*" if _overlapped(row) else seconds(took)


def _overlapped(row: RunResult | ShapesResult) -> bool:
    return bool((row if isinstance(row, ShapesResult) else row.compilation).compile_overlapped)


def overlap_footnote(rows: Iterable[RunResult | ShapesResult]) -> Paragraph:
    is_needed = any(_overlapped(row) and compile_time(row) != MISSING for row in rows)
    return Paragraph(_OVERLAPPED if is_needed else "")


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
    if len(items) <= most:
        return Bullets(items)
    return Bullets([*items[:most], rest.format(len(items) - most)])


def truncated(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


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
    return replace(table, header=header, rows=rows, layout="".join(layout))


def by_workload(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Rows that belong in one table, under its title."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        model = f"{row.model} ({assignments(row.params)})" if row.params else row.model
        # The gate's key is from before the model runs, and so does not know of its own autocast.
        own = row.notice("autocasts")
        dtype = f"autocast to {own.figures['dtype']}" if own else row.workload.precision
        dtype += ", forward and backward" if row.train else ""
        dtype += f", {row.quantize}" if row.quantize and not isinstance(row, RunResult) else ""
        dtype += f", {row.ranks} ranks" if row.ranks > 1 else ""
        relation = "generated for" if getattr(row, "generated_only", False) else "on"
        title = f"{model} {relation} {row.device}, {dtype}".removesuffix(", ")
        groups.setdefault(title, []).append(row)
    return groups


def panels(run: Run, section: str, blocks: Callable[[list[Row]], Iterable[Block]]) -> list[Block]:
    """One for each workload."""
    workloads = by_workload(run.results)
    return [Panel(section, title, [*blocks(rows)], rows[0]) for title, rows in workloads.items()]


def remarks(
    rows: Sequence[Row],
    about: Callable[[Row], Iterable[str]] = lambda row: row.warnings,
    name: Callable[[Row], str] = lambda row: row.path,
) -> Remarks:
    """Each remark once, with the paths that it holds for unless that is all of them."""
    paths_of: dict[str, list[str]] = {}
    for row in rows:
        for text in dict.fromkeys(about(row)):
            paths_of.setdefault(text, []).append(name(row))
    general = [text for text, paths in paths_of.items() if len(paths) == len(rows)]
    particular = [f"{', '.join(p)}: {text}" for text, p in paths_of.items() if text not in general]
    return Remarks([*map(capitalised, general), *particular])


def without(row: Result, sentences: Sequence[str], *codes: str) -> list[str]:
    """The row's warnings or notes, but for those of some notices."""
    dropped = {notices.sentence(notice) for notice in row.notices if notice.code in codes}
    return [sentence for sentence in sentences if sentence not in dropped]


def advice(run: Run, rows: Sequence[RunResult]) -> tuple[Verdict, str | None]:
    """The run's verdict on these rows' workload, and the path that it recommends."""
    found = next(each for each in run.verdicts if each.workload in by_workload(rows))
    return Verdict(found.correctness, found.all_right, found.choice, remarks(rows).items), found.use


def on_calls(calls: Sequence[CallResult], noun: str = "call") -> str:
    """What a path did with them. A call that it refuses has no answer, and so no wrong one."""
    counts = Counter(call.status for call in calls)
    said = [f"{ON_CALLS[status]} {counts[status]}" for status in ON_CALLS if counts[status]]
    return f"{listing(said)} of {plural(len(calls), noun)}"


def trial_problem(row: Result) -> str:
    """Why a row does not pass its trials."""
    failed = row.notice("trials-failed")
    if failed and not row.findings:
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


def footer(run: Run) -> Block:
    """HTML has a section on the environment instead."""
    hardware, versions = run.environment.get("hardware", {}), run.environment.get("versions", {})
    threads = run.environment.get("settings", {}).get("threads", "?")
    used = [f"{hardware.get('cpu', 'unknown CPU')}, threads: {threads}"]
    if "used" in hardware:
        used[:0] = dict.fromkeys(hardware["used"].values())
    elif any(row.device.startswith("cuda") for row in run.results):
        used[:0] = dict.fromkeys(gpu["name"] for gpu in hardware.get("gpus", []))
    said = [] if run.complete else ["This run was stopped before it finished."]
    if variables := run.environment.get("variables"):
        given = ", ".join(f"{name}={value}" for name, value in variables.items())
        said.append(f"The environment sets {given}, which can change results.")
    said.append("; ".join([*used, software(versions)]))
    return ByFormat(text=[*map(Paragraph, said)])


def software(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def error(value: float | None) -> str:
    if not value:
        return MISSING if value is None else "0"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")


def error_of(row: RunResult) -> str:
    """Against the model as it was written, so that a quantized row never looks the more exact."""
    if row.quantize and row.correctness.error is not None:
        return error(
            row.correctness.quantization_error
            and max(row.correctness.quantization_error, row.correctness.error)
        )
    return error(row.correctness.error)


def untried(fix: str, found: GraphBreak | None = None) -> str:
    """The words for a library's line are no suggestion, and need no mark."""
    return fix if found and found.library else f"Untried on this code: {fix}"


def break_in_words(found: GraphBreak) -> str:
    return f"in {found.function} ({found.kind}): {found.source}"


def location(row: RunResult) -> str:
    found = row.blame.location
    assert found
    line = f", at {found.file}:{found.line} ({found.source})" if found.file else ""
    whose = f"; the culprit is {row.blame.culprit}" if row.blame.culprit else ""
    line += f", together with {some_of(row.blame.other_lines)}" if row.blame.other_lines else ""
    return f"first goes wrong in {found.module or 'the model itself'}{line}: {found.detail}{whose}"
