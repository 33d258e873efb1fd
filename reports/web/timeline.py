"""When a watched program stalled to compile: a lane for each function, a bar for each stall."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from crosspath.base.records import Run
from crosspath.base.watch_records import Compile, WatchResult
from crosspath.reports import figures, watch_page
from crosspath.reports.web.layout import Panel

# Each with the number of its colour.
_SORTS = {"first compile": 1, "recompile": 2, "put off until it ran": 3, "unfinished": 0}


@dataclass(frozen=True)
class Span:
    # As shares of the whole run.
    start: float
    width: float
    series: int
    title: str


@dataclass(frozen=True)
class Lane:
    label: str
    spans: Sequence[Span]
    text: str


@dataclass(frozen=True)
class Timeline:
    caption: str
    lanes: Sequence[Lane]
    legend: dict[str, int]


def panels(runs: Sequence[Run]) -> Iterator[Panel]:
    for run in (run for run in runs if run.command == "watch"):
        for rows in watch_page.agreeing(run.results):
            if rows[0].timeline:
                lasted = run.environment.get("watch", {}).get("seconds", 0)
                yield Panel(watch_page.title(rows, run), "", [_timeline(rows[0], lasted)])


def _timeline(row: WatchResult, lasted: float) -> Timeline:
    end = max(lasted, *(stall.start_s + (stall.seconds or 0) for stall in row.timeline), 1e-9)
    causes = {again.compile_id: again.cause for again in row.recompiles}
    by_function: dict[str, list[Compile]] = {}
    for stall in row.timeline:
        by_function.setdefault(stall.function or stall.phase, []).append(stall)

    def span(stall: Compile) -> Span:
        seconds = end - stall.start_s if stall.seconds is None else stall.seconds
        said = f"{stall.phase} {stall.compile_id}: {figures.seconds(seconds)}"
        said += f", from {figures.seconds(stall.start_s)}"
        said += f"; {causes.get(stall.compile_id)}" if stall.is_recompile else ""
        return Span(stall.start_s / end, max(seconds / end, 0.003), _SORTS[_sort(stall)], said)

    lanes = [
        Lane(name, [*map(span, stalls)], figures.seconds(sum(s.seconds or 0 for s in stalls)))
        for name, stalls in by_function.items()
    ]
    used = set(map(_sort, row.timeline))
    legend = {sort: series for sort, series in _SORTS.items() if sort in used}
    return Timeline(
        f"Compiles from the start, at the left, to {figures.seconds(end)}", lanes, legend
    )


def _sort(stall: Compile) -> str:
    if stall.seconds is None:
        return "unfinished"
    if stall.phase != "frame":
        return "put off until it ran"
    return "recompile" if stall.is_recompile else "first compile"
