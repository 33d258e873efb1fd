"""The report of `breaks`, and the tables of breaks and recompiles that others share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from crosspath.base.text import plural, some_of
from crosspath.commands.breaks.records import BreaksResult, BreakTrace
from crosspath.records.breaks import Cause, GraphBreak, Recompile, SettingTrial, with_echoes
from crosspath.records.kernels import SourceLine
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.reports.document import Block, ByFormat, Paragraph, Table, Verdict
from crosspath.reports.formatting import COSTS, untried
from crosspath.reports.pages.advice import advice, not_advised, what_removed

_MOST_CONDITIONS, _NEARBY = 5, 4
_CONDITIONS = {
    "config-field": "{}",
    "attribute": "the attribute {}",
    "argument": "the argument {}",
    "training-mode": "training mode",
    "random-draw": "a random draw ({})",
}


@dataclass(frozen=True)
class Excerpt:
    title: str
    # Each line's number, its text, and for one that breaks, the labels and what is said.
    lines: Sequence[tuple[int, str, list[list[str]]]]


@dataclass(frozen=True)
class BreakSites:
    """For HTML, which sets each break among the lines of its function that any run has stored."""

    explained: Sequence[tuple[GraphBreak, list[list[str]]]]

    def excerpts(self, known: Mapping[str, SourceLine]) -> Iterator[Excerpt]:
        for found, said in self.explained:
            lines = []
            for number in range(found.line - _NEARBY, found.line + _NEARBY + 1):
                near = known.get(f"{found.file}:{number}")
                if number == found.line:
                    lines.append((number, found.source or "(source not available)", said))
                elif near and near.function == found.function:
                    lines.append((number, near.text, []))
            yield Excerpt(f"{found.file}:{found.line}, in {found.function}", lines)


def page(run: Run) -> list[Block]:
    return [*formatting.panels(run, "breaks", workload), formatting.footer(run)]


def workload(rows: Sequence[BreaksResult], has_verdict: bool = True) -> Iterator[Block]:
    (row,) = rows = rows[:1]
    trace = row.trace
    is_good, warnings = row.status == "ok" and not trace.breaks, formatting.remarks(rows).items
    yield Verdict(summary(row), is_good, "", warnings) if has_verdict else Paragraph(summary(row))
    yield from advice(row)
    yield sites(trace.breaks or (), row.settings_tried, trace.recompiles)
    if any(found.time_ms is not None for found in trace.breaks or ()):
        yield Paragraph(f"The costliest is first. {how_measured('3 calls')}{_uncharged(trace)}")
    if has_verdict:  # `check` has shown them already
        yield from recompiles(trace.recompiles, trace.breaks or ())
    yield from not_advised(row)
    for why in filter(None, map(row.missing.get, ("time_ms", "recompiles", "settings_tried"))):
        yield Paragraph(f"{formatting.capitalised(why)}.")
    yield formatting.remarks(rows, lambda row: row.warnings + row.notes)


def summary(row: BreaksResult) -> str:
    trace = row.trace
    if trace.breaks is None or trace.graphs is None:
        return f"Its breaks are unknown: {formatting.problem(row)}."
    gradients = "with gradients" if row.train else "under no_grad"
    again = (
        f" Over all its calls: {count_recompiles(trace.recompiles)}." if trace.recompiles else ""
    )
    return (
        f"{count_breaks(trace.breaks)} and {plural(trace.graphs, 'graph')}, in {row.mode} mode "
        f"{gradients}. {trace.ops_outside_graphs} of {plural(trace.ops or 0, 'op')} "
        f"({trace.uncompiled_share or 0:.0%}) ran outside any graph.{again}"
    )


def count_breaks(breaks: Sequence[GraphBreak]) -> str:
    return _with_causes(len(breaks), "break", len(with_echoes(breaks)))


def count_recompiles(every: Sequence[Recompile]) -> str:
    causes = {
        again.caused_by or ((again.file, again.line) if again.modules else number)
        for number, again in enumerate(every)
        if not again.follows
    }
    return _with_causes(len(every), "recompile", len(causes))


def _with_causes(count: int, noun: str, causes: int) -> str:
    return plural(count, noun) + (f" (from {plural(causes, 'cause')})" if causes < count else "")


def _uncharged(trace: BreakTrace) -> str:
    charged = sum(found.ops_outside_graphs or 0 for found in trace.breaks or ())
    rest = (trace.ops_outside_graphs or 0) - charged
    return f" No break accounts for {rest} of the ops outside graphs." if rest > 0 else ""


def how_measured(calls: str) -> str:
    return (
        f"A time is that of the ops outside graphs, each timed alone in eager, as the median of "
        f"{calls}. It is not what a fix would save."
    )


def sites(
    breaks: Sequence[GraphBreak],
    tried: Sequence[SettingTrial] = (),
    again: Sequence[Recompile] = (),
) -> Block:
    """A table for each cause, with the breaks and recompiles that only follow from it."""
    first_said: dict[str, str] = {}
    explained = [
        (found, _explanation(found, echoes, tried, again, first_said))
        for found, echoes in with_echoes(breaks)
    ]
    tables = [
        Table(
            ["where", f"{found.file}:{found.line} in {found.function}"],
            [["source", found.source or "(not available)"], *said],
            "lw",
        )
        for found, said in explained
    ]
    return ByFormat([BreakSites(explained)], tables)


def _explanation(
    found: GraphBreak,
    echoes: Sequence[GraphBreak],
    tried: Sequence[SettingTrial],
    again: Sequence[Recompile],
    first_said: dict[str, str],
) -> list[list[str]]:
    """`first_said` has the break at which each text already stands."""
    place = f"{found.file}:{found.line}"

    def once(text: str) -> str:
        first = first_said.setdefault(text, place)
        return text if first == place else min(text, f"as at {first}", key=len)

    times = "once" if found.hits == 1 else f"{found.hits} times"
    reached = f", reached {times} in a call" if found.hits else ""
    known_as = f"Dynamo's {found.torch_id}" if found.torch_id else "Dynamo"
    lines = [["kind", f"{found.kind}{reached} ({once(f'{known_as}: {found.message}')})"]]
    lines += [["also", f"{c.kind} ({once(f'Dynamo: {c.message}')})"] for c in found.also]
    if found.library:
        lines.append(["inside", _inside(found)])
    if found.conditions:
        named = [_CONDITIONS[c.kind].format(c.name.removeprefix("self.")) for c in found.conditions]
        lines.append(["behind", once(some_of(named, _MOST_CONDITIONS))])
    cost = once(COSTS[found.cost].format(found.costs_function))
    lines.append(["cost", cost + _measured([found, *echoes])])
    if echoes:
        places = some_of([f"{echo.file}:{echo.line}" for echo in echoes])
        lines.append(["causes", f"{plural(len(echoes), 'more break')}, at {places}"])
    caused = [each for each in again if each.caused_by == found.location]
    for kind in dict.fromkeys(each.kind for each in caused):
        own = [each for each in caused if each.kind == kind]
        fullest = max(own, key=lambda each: len(each.modules))
        lines.append(["causes", f"{_stalls(own)}: {fullest.cause}"])
    is_searched = bool(tried and found.library and found.kind != "optimiser")
    if said := what_removed(place, tried) or (is_searched and "nothing removed it without a loss"):
        lines.append(["tried", said])
    fixes = dict.fromkeys(_untried_fix(cause, found, bool(tried)) for cause in found.causes)
    return lines if is_searched else lines + [["fix", once(fix)] for fix in fixes]


def _untried_fix(cause: Cause, found: GraphBreak, was_searched: bool) -> str:
    fix = untried(cause.fix, found)
    is_open = cause.setting and not was_searched
    return f"{fix} Or try `{cause.setting}`, which was not tried here." if is_open else fix


def recompiles(every: Sequence[Recompile], breaks: Sequence[GraphBreak] = ()) -> Iterator[Table]:
    """One table for each fix, the longest stall first. Those under one of `breaks` are left out."""
    shown = {found.location for found in breaks}
    # Each change, as the recompile that it caused first and those that followed.
    changes: list[list[Recompile]] = []
    for again in (again for again in every if again.caused_by not in shown):
        first = next((c for c in reversed(changes) if c[0].compile_id == again.follows), None)
        if first:
            first.append(again)
        else:
            changes.append([again])
    by_fix: dict[tuple[str, str], list[list[Recompile]]] = {}
    for change in changes:
        kind = "different-modules" if change[0].modules else change[0].kind
        by_fix.setdefault((kind, change[0].fix), []).append(change)
    groups = sorted(by_fix.items(), key=lambda item: -sum(r.stall_s for c in item[1] for r in c))
    for (kind, fix), group in groups:
        # A later list of the modules that share a function holds each earlier one.
        latest = {(c[0].file, c[0].line): c[0].cause for c in group if c[0].modules}
        by_cause: dict[str, list[list[Recompile]]] = {}
        for change in group:
            first_one = change[0]
            cause = latest.get((first_one.file, first_one.line), first_one.cause)
            by_cause.setdefault(cause, []).append(change)
        rows = []
        for cause, own in by_cause.items():
            rows += [["cause", cause], *_stall_lines(own)]
        title = f"{plural(sum(map(len, group)), 'recompile')}: {kind}"
        yield Table(("why", title), [*rows, ["fix", untried(fix)]], "lw")


def _stall_lines(changes: Sequence[Sequence[Recompile]]) -> Iterator[list[str]]:
    """A line for each function in which a change first showed."""
    by_function: dict[tuple[str, int], list[Sequence[Recompile]]] = {}
    for change in changes:
        by_function.setdefault((change[0].file, change[0].line), []).append(change)
    for own in by_function.values():
        first, every = own[0][0], [again for change in own for again in change]
        caller = f", called from {first.called_from}" if first.called_from else ""
        said = f"{first.function} ({first.file}:{first.line}{caller})"
        said += f", {len(own)} times" if own[1:] else ""
        said += f", and {len(every) - len(own)} more that followed" if every[len(own) :] else ""
        stall = formatting.seconds(sum(again.stall_s for again in every))
        yield [stall, f"{said}{_limit(every)}. Guard: {first.guard}"]


def _stalls(every: Sequence[Recompile]) -> str:
    stall = formatting.seconds(sum(again.stall_s for again in every))
    return f"{plural(len(every), 'recompile')} ({stall}{_limit(every)})"


def _limit(every: Sequence[Recompile]) -> str:
    hit = any(again.hit_limit for again in every)
    return "; it hit the limit, and such calls now run in eager" if hit else ""


def _inside(found: GraphBreak) -> str:
    inner = f", at {found.origin}" if found.origin != f"{found.file}:{found.line}" else ""
    caller = f", reached from {found.called_from}" if found.called_from else ""
    return f"{found.library}{inner}{caller}"


def _measured(group: Sequence[GraphBreak]) -> str:
    """Of a break together with those that follow from it."""
    if group[0].ops_outside_graphs is None:
        return ""
    ops = sum(found.ops_outside_graphs or 0 for found in group)
    said = f"; {plural(ops, 'op')} outside graphs"
    if ops and group[0].time_ms is not None:
        said += f", {formatting.significant(sum(found.time_ms or 0 for found in group))} ms a call"
    if group[0].host_waits is not None:
        waits = sum(found.host_waits or 0 for found in group)
        said += (
            f"; the host waits for the GPU {plural(waits, 'time')}" if waits else "; no host wait"
        )
    return said
