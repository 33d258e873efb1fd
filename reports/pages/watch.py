"""The report of `watch`."""

import contextlib
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosspath.base.text import listing, plural, some_of
from crosspath.commands.watch.records import Captured, CompileEvent, WatchResult
from crosspath.records.run import Run
from crosspath.reports import charts, formatting
from crosspath.reports.document import (
    Block,
    Bullets,
    ByFormat,
    Code,
    Heading,
    Panel,
    Paragraph,
    Remarks,
    Table,
    Verdict,
)
from crosspath.reports.pages import check as check_page
from crosspath.reports.pages import startup
from crosspath.reports.pages.breaks import (
    count_breaks,
    count_recompiles,
    how_measured,
    recompiles,
    sites,
)

_FILLER = "the text in its calls is not saved; filler of the same length stands in for it"
_ROUND_THE_MODEL = (
    "torch.compile(model) compiles only calls of what it returns; model.compile() compiles every "
    "call of the model"
)
_FUNCTIONS = ("function", "graphs", "recompiles", "first at", "compiling")
_CAPTURES = ("model", "component", "share", "calls", "saved", "size on disk")
_MOST_FUNCTIONS = 6
# Each kind of stall, with the number of its colour.
_COLOURS = {"first compile": 1, "recompile": 2, "put off until it ran": 3, "unfinished": 0}


@dataclass(frozen=True)
class Timeline:
    """A lane for each function, and a bar for each stall. Places are shares of the whole run."""

    # A function, its time, and each bar's start, width, colour and title.
    lanes: Sequence[tuple[str, str, list[tuple[float, float, int, str]]]]
    ticks: Sequence[charts.Tick]
    legend: dict[str, int]


def page(run: Run) -> list[Block]:
    about, groups = run.environment.get("watch", {}), _agreeing(run.results)
    exited_well = bool(about.get("stopped")) or all(row.exit_code == 0 for row in run.results)
    opening: list[Block] = []
    if "check" in run.environment:
        changes = [change.located() for row in run.results for change in row.changes]
        opening += [Verdict(check_page.verdict(run), run.passed), Bullets(changes)]
    if len(groups) != 1:
        opening.append(Verdict(_ending(run), exited_well))
    blocks: list[Block] = [Panel("watch", "", opening)]
    for rows in groups:
        row = rows[0]
        is_clean = row.status == "ok" and not (
            row.trace.breaks or row.trace.recompiles or row.skipped or row.uncompiled_calls
        )
        said = (_ending(run), _summary(row)) if len(groups) == 1 else (_summary(row), "")
        is_good = exited_well and is_clean and bool(row.trace.graphs)
        verdict = Verdict(said[0], is_good, said[1], formatting.remarks([row]).items)
        own = [verdict, *_process(row, about.get("seconds", 0))]
        blocks.append(Panel("watch", _title(rows, run), own))
    if folder := about.get("capture"):
        blocks += _captures([c for row in run.results for c in row.captured], folder)
    return blocks


def _agreeing(rows: Sequence[WatchResult]) -> list[list[WatchResult]]:
    groups: dict[str, list[WatchResult]] = {}
    for row in rows:
        # A guard can quote a value, such as a loss, that differs between ranks.
        facts: list[Any] = [
            row.model,
            row.status,
            row.trace.graphs,
            row.skipped,
            row.cudagraph_skips,
        ]
        facts.append(sorted((b.file, b.line, b.kind, b.cost) for b in row.trace.breaks or ()))
        facts.append([(r.file, r.line, r.kind, r.hit_limit) for r in row.trace.recompiles])
        groups.setdefault(repr(facts), []).append(row)
    return list(groups.values())


def _title(rows: Sequence[WatchResult], run: Run) -> str:
    first = rows[0]
    if len(run.results) == 1:
        return first.model
    has_ranks = all(row.rank is not None for row in rows)
    names = list(dict.fromkeys(str(row.rank if has_ranks else row.pid) for row in rows))
    one, many = ("rank", "ranks") if has_ranks else ("process", "processes")
    if len(names) == 1:
        return f"{first.model}: {one} {names[0]}"
    return f"{first.model}: {many} {listing(names)} agree; the times are the first's"


def _summary(row: WatchResult) -> str:
    if row.trace.breaks is None:
        return f"Its breaks are unknown: {row.reason}."
    if not row.timeline:
        return f"Nothing was compiled: no function under torch.compile was called.{_in_eager(row)}"
    counts = [count_breaks(row.trace.breaks), count_recompiles(row.trace.recompiles)]
    said = f"{listing([*counts, plural(row.trace.graphs or 0, 'graph')])}."
    said = said if row.trace.graphs else f"Nothing was compiled: {said}"
    said += f"{_in_eager(row)} Compiling took {formatting.seconds(row.compile_s)}"
    if row.trace.recompiles:
        recompiling = formatting.seconds(sum(r.stall_s for r in row.trace.recompiles))
        said += f", {recompiling} of it in recompiles"
    looked_up = row.cache_hits + row.cache_misses
    cache = f"had {row.cache_hits} of {plural(looked_up, 'graph')}" if looked_up else "was not used"
    return f"{said}. Inductor's cache {cache}."


def _in_eager(row: WatchResult) -> str:
    """What did not run compiled, though no break says so."""
    said = ""
    if limited := row.trace.at_recompile_limit:
        said += f" {listing(limited)} hit the recompile limit, so further cases run in eager."
    if row.uncompiled_calls:
        in_evaluation = not any(each.training for each in row.uncompiled_modules)
        calls = plural(row.uncompiled_calls, "evaluation call" if in_evaluation else "call")
        said += f" {calls} went round the compiled model, and ran in eager."
    return said


def _process(row: WatchResult, lasted: float) -> Iterator[Block]:
    by_function: dict[str, list[CompileEvent]] = {}
    for stall in row.timeline:
        by_function.setdefault(stall.function or stall.phase, []).append(stall)
    if by_function:
        yield ByFormat([_timeline(row, by_function, lasted)], _functions(by_function))
        yield from startup.explanation(row.timeline)
    if row.trace.breaks:
        yield Heading("Breaks, the costliest first")
        yield sites(row.trace.breaks, again=row.trace.recompiles)
        yield Paragraph(_how_measured(row))
    if tables := list(recompiles(row.trace.recompiles, row.trace.breaks or ())):
        yield Heading("Recompiles")
        yield from tables
    skipped: dict[str, list[str]] = {}
    for frame in row.skipped:
        skipped.setdefault(frame.reason, []).append(f"{frame.function} ({frame.file}:{frame.line})")
    remarks = [
        f"{some_of(names)} {'were' if len(names) > 1 else 'was'} not compiled: {reason}"
        for reason, names in skipped.items()
    ]
    for each in row.uncompiled_modules:
        where = f" at {each.site}" if each.site else ""
        mode = "training" if each.training else "evaluation"
        remarks.append(
            f"{each.module} itself had {plural(each.calls, 'call')}{where}, in {mode} mode"
        )
    if row.uncompiled_modules:
        remarks.append(_ROUND_THE_MODEL)
    remarks += [f"CUDA graphs were skipped: {why}" for why in dict.fromkeys(row.cudagraph_skips)]
    for stall in row.timeline:
        if stall.seconds is None:
            remarks.append(f"The program ended while {stall.function} was being compiled")
    if row.status != "ok" and row.trace.breaks is not None:
        remarks.append(f"This is incomplete, because {row.reason}")
    yield Remarks([*remarks, *map(formatting.capitalised, row.warnings + row.notes)])


def _total_s(stalls: Sequence[CompileEvent]) -> float:
    return sum(stall.seconds or 0 for stall in stalls)


def _functions(by_function: Mapping[str, Sequence[CompileEvent]]) -> list[Block]:
    slowest = sorted(by_function.items(), key=lambda item: -_total_s(item[1]))
    if len(slowest) > _MOST_FUNCTIONS:  # the rest share a line, so that the columns add up
        slowest, rest = slowest[: _MOST_FUNCTIONS - 1], slowest[_MOST_FUNCTIONS - 1 :]
        pooled = sorted((stall for _, own in rest for stall in own), key=lambda s: s.start_s)
        slowest.append((f"{len(rest)} more", pooled))
    lines = [
        [
            name,
            str(sum(stall.made_graph for stall in stalls)),
            str(sum(stall.is_recompile for stall in stalls)),
            *map(formatting.seconds, (stalls[0].start_s, _total_s(stalls))),
        ]
        for name, stalls in slowest
    ]
    return [Table(_FUNCTIONS, lines, "wrrrr")]


def _timeline(
    row: WatchResult, by_function: Mapping[str, Sequence[CompileEvent]], lasted: float
) -> Timeline:
    end = max(lasted, *(stall.start_s + (stall.seconds or 0) for stall in row.timeline), 1e-9)
    causes = {again.compile_id: again.cause for again in row.trace.recompiles}

    def bar(stall: CompileEvent) -> tuple[float, float, int, str]:
        seconds = end - stall.start_s if stall.seconds is None else stall.seconds
        said = f"{stall.phase} {stall.compile_id}: {formatting.seconds(seconds)}"
        said += f", from {formatting.seconds(stall.start_s)}"
        for name, took in startup.seconds_by_phase([stall]).items():
            said += f"; {name} {took:.2f} s"
        if stall.is_recompile and stall.compile_id in causes:
            said += f"; {causes[stall.compile_id]}"
        return stall.start_s / end, max(seconds / end, 0.003), _COLOURS[_kind(stall)], said

    lanes = [
        (name, formatting.seconds(_total_s(stalls)), [*map(bar, stalls)])
        for name, stalls in by_function.items()
    ]
    used = set(map(_kind, row.timeline))
    legend = {kind: colour for kind, colour in _COLOURS.items() if kind in used}
    return Timeline(lanes, charts.linear_ticks(end, "{:g} s".format), legend)


def _kind(stall: CompileEvent) -> str:
    if stall.seconds is None:
        return "unfinished"
    if stall.phase != "frame":
        return "put off until it ran"
    return "recompile" if stall.is_recompile else "first compile"


def _how_measured(row: WatchResult) -> str:
    why = row.missing.get("time_ms")
    if all(found.time_ms is None for found in row.trace.breaks or ()):
        return f"The order is by how much Dynamo gave up. Ops and times are missing: {why}."
    how = how_measured("up to 5 early calls of the compiled function")
    return f"{how} Where they are missing, {why}." if why else how


def _captures(captured: Sequence[Captured], folder: str) -> list[Block]:
    by_size = sorted(captured, key=lambda each: -each.weight_bytes)
    saved = sorted((c for c in by_size if not c.failure), key=lambda c: -(c.share or 0))
    failed = Bullets([f"{c.name} could not be saved: {c.failure}" for c in captured if c.failure])
    if not saved:
        return [
            failed if failed.items else Paragraph("Nothing was captured: no module was called.")
        ]
    places = [str(Path(folder, each.name)) for each in saved]
    rows = [
        [
            place,
            each.component or formatting.MISSING,
            formatting.percent(each.share),
            str(each.calls_made or formatting.MISSING),
            str(each.calls),
            formatting.size(each.disk_bytes),
        ]
        for place, each in zip(places, saved, strict=True)
    ]
    first, with_filler = saved[0], ", ".join(each.name for each in saved if each.has_filler)
    words = ["crosspath", "run", f"./{places[0]}" if places[0].startswith("-") else places[0]]
    if first.train:
        words.append("--train")
    if first.autocast:
        words += ["--autocast", "--dtype", first.autocast]
    words += ["--device", first.device]
    return [
        Heading("Captured"),
        formatting.without_empty_columns(Table(_CAPTURES, rows, "wlrrrr")),
        Bullets([f"{with_filler}: {_FILLER}"] if with_filler else []),
        failed,
        Paragraph("Each is a MODEL for any command. To go on:"),
        Code(shlex.join(words), "sh"),
    ]


def _ending(run: Run) -> str:
    about, versions = run.environment.get("watch", {}), run.environment.get("versions", {})
    code = run.results[0].exit_code if run.results else None
    if code is None:
        return "The program had not ended when this was saved."
    how = f"exited with {code}"
    if about.get("stopped"):
        how = "was stopped by --stop-after"
    elif code < 0:
        with contextlib.suppress(ValueError):
            how = f"was ended by {signal.Signals(-code).name}"
    lasted = formatting.seconds(about.get("seconds", 0))
    torch = f", on torch {versions['torch']}" if "torch" in versions else ""
    if not about.get("command", True):
        return f"The block {'raised' if code else 'ended'} after {lasted}{torch}."
    return f"The program {how} after {lasted}{torch}."
