"""The report of `watch`."""

import contextlib
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crosspath.base.records import Run
from crosspath.base.text import listing, plural
from crosspath.base.watch_records import Captured, WatchResult
from crosspath.reports import breaks_page, check_page, figures
from crosspath.reports.document import Block, Bullets, Code, Heading, Paragraph, Table

_FILLER = "{}: the text in its calls is not saved; filler of the same length stands in for it"


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for rows in agreeing(run.results):
        blocks += [Heading(title(rows, run)), *_process(rows[0])]
    about = run.environment.get("watch", {})
    if about.get("capture"):
        blocks += _captures([c for row in run.results for c in row.captured], about["capture"])
    blocks.append(Paragraph(_ending(run)))
    if "check" in run.environment:
        changes = [change.located() for row in run.results for change in row.changes]
        blocks += [Bullets(changes), Paragraph(check_page.verdict(run))]
    return blocks


def agreeing(rows: Sequence[WatchResult]) -> list[list[WatchResult]]:
    groups: dict[str, list[WatchResult]] = {}
    for row in rows:
        # A guard can quote a value, such as a loss, that differs between ranks.
        facts: list[Any] = [row.model, row.status, row.graphs, row.skipped, row.cudagraph_skips]
        facts.append(sorted((b.file, b.line, b.kind, b.cost) for b in row.breaks or ()))
        facts.append([(r.file, r.line, r.kind, r.hit_limit) for r in row.recompiles])
        groups.setdefault(repr(facts), []).append(row)
    return list(groups.values())


def title(rows: Sequence[WatchResult], run: Run) -> str:
    first = rows[0]
    if len(run.results) == 1:
        return first.model
    has_ranks = all(row.rank is not None for row in rows)
    names = list(dict.fromkeys(str(row.rank if has_ranks else row.pid) for row in rows))
    one, many = ("rank", "ranks") if has_ranks else ("process", "processes")
    if len(names) == 1:
        return f"{first.model}: {one} {names[0]}"
    return f"{first.model}: {many} {listing(names)} agree; the times are the first's"


def summary(row: WatchResult) -> str:
    if row.breaks is None:
        return f"Its breaks are unknown: {row.reason}."
    if not row.timeline:
        return "Nothing was compiled: no function under torch.compile was called."
    counts = [plural(len(row.breaks), "break"), plural(len(row.recompiles), "recompile")]
    said = f"{listing([*counts, plural(row.graphs or 0, 'graph')])}."
    said = said if row.graphs else f"Nothing was compiled: {said}"
    said += f" Compiling took {figures.seconds(row.compile_s)}"
    if row.recompiles:
        said += f", {figures.seconds(sum(r.stall_s for r in row.recompiles))} of it in recompiles"
    looked_up = row.cache_hits + row.cache_misses
    cache = f"had {row.cache_hits} of {plural(looked_up, 'graph')}" if looked_up else "was not used"
    return f"{said}. Inductor's cache {cache}."


def _process(row: WatchResult) -> list[Block]:
    blocks: list[Block] = [Paragraph(summary(row))]
    if row.breaks:
        blocks += [Heading("Breaks, the costliest first"), *map(breaks_page.site, row.breaks)]
        blocks.append(Paragraph(_how_measured(row)))
    if row.recompiles:
        blocks += [Heading("Recompiles"), *breaks_page.recompiles(row.recompiles)]
    remarks = [
        f"{s.function} ({s.file}:{s.line}) was not compiled: {s.reason}" for s in row.skipped
    ]
    remarks += [f"{name} hit the recompile limit" for name in row.at_recompile_limit]
    remarks += [f"CUDA graphs were skipped: {reason}" for reason in row.cudagraph_skips]
    remarks += [
        f"The program ended while {stall.function} was being compiled"
        for stall in row.timeline
        if stall.seconds is None
    ]
    if row.status != "ok" and row.breaks is not None:
        remarks.append(f"This is incomplete, because {row.reason}")
    return [*blocks, Bullets([*remarks, *map(figures.capitalised, row.warnings + row.notes)])]


def _how_measured(row: WatchResult) -> str:
    why = row.missing.get("time_ms")
    if all(found.time_ms is None for found in row.breaks or ()):
        return f"The order is by how much Dynamo gave up. Ops and times are missing: {why}."
    how = breaks_page.how_measured("up to 5 early calls of the compiled function")
    return f"{how} Where they are missing, {why}." if why else how


def _captures(captured: Sequence[Captured], folder: str) -> list[Block]:
    saved = sorted((c for c in captured if not c.failure), key=lambda c: -c.weight_bytes)
    failed = Bullets([f"{c.name} could not be saved: {c.failure}" for c in captured if c.failure])
    if not saved:
        return [
            failed if failed.items else Paragraph("Nothing was captured: no module was called.")
        ]
    places = [str(Path(folder, each.name)) for each in saved]
    rows = [
        [place, _size_on_disk(each), str(each.calls)]
        for place, each in zip(places, saved, strict=True)
    ]
    first = saved[0]
    words = ["crosspath", "run", f"./{places[0]}" if places[0].startswith("-") else places[0]]
    words += ["--train"] * first.train
    words += ["--autocast", "--dtype", first.autocast] if first.autocast else []
    words += ["--device", first.device]
    return [
        Heading("Captured"),
        Table(("model", "size on disk", "calls"), rows, "wrr"),
        Bullets([_FILLER.format(each.name) for each in saved if each.has_filler]),
        failed,
        Paragraph("Each is a MODEL for any command. To go on:"),
        Code(shlex.join(words), "sh"),
    ]


def _size_on_disk(captured: Captured) -> str:
    return figures.MISSING if captured.disk_bytes is None else figures.size(captured.disk_bytes)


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
    lasted = figures.seconds(about.get("seconds", 0))
    torch = f", on torch {versions['torch']}" if "torch" in versions else ""
    if not about.get("command", True):
        return f"The block {'raised' if code else 'ended'} after {lasted}{torch}."
    return f"The program {how} after {lasted}{torch}."
