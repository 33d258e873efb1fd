"""The report of `breaks`, and the tables of breaks and recompiles that others share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from crosspath.base.text import listing, plural
from crosspath.commands.breaks.records import BreaksResult
from crosspath.records.breaks import GraphBreak, Recompile, SettingTrial
from crosspath.records.kernels import SourceLine
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.reports.document import Block, ByFormat, Paragraph, Table, Verdict
from crosspath.reports.formatting import COSTS

_MOST_NAMED, _NEARBY = 3, 4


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
    is_good, warnings = row.status == "ok" and not row.trace.breaks, formatting.remarks(rows).items
    yield Verdict(summary(row), is_good, "", warnings) if has_verdict else Paragraph(summary(row))
    yield sites(row.trace.breaks or (), row.settings_tried)
    if any(found.time_ms is not None for found in row.trace.breaks or ()):
        yield Paragraph(f"The costliest is first. {how_measured('3 calls')}")
    if why := row.missing.get("time_ms"):
        yield Paragraph(f"{formatting.capitalised(why)}.")
    for trial in row.settings_tried:
        yield _trial(trial, row.trace.uncompiled_share or 0)
    yield formatting.remarks(rows, lambda row: row.warnings + row.notes)


def summary(row: BreaksResult) -> str:
    if row.trace.breaks is None or row.trace.graphs is None:
        return f"Its breaks are unknown: {formatting.problem(row)}."
    gradients = "with gradients" if row.train else "under no_grad"
    breaks = plural(len(row.trace.breaks), "break")
    return (
        f"{breaks} and {plural(row.trace.graphs, 'graph')}, in {row.mode} mode "
        f"{gradients}. {row.trace.ops_outside_graphs} of {plural(row.trace.ops or 0, 'op')} "
        f"({row.trace.uncompiled_share or 0:.0%}) ran outside any graph."
    )


def how_measured(calls: str) -> str:
    return (
        f"A time is that of the ops outside graphs, each timed alone in eager, as the median of "
        f"{calls}. It is not what a fix would save."
    )


def sites(breaks: Sequence[GraphBreak], tried: Sequence[SettingTrial] = ()) -> Block:
    first_said: dict[str, str] = {}
    explained = [(found, _explanation(found, tried, first_said)) for found in breaks]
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
    found: GraphBreak, tried: Sequence[SettingTrial], first_said: dict[str, str]
) -> list[list[str]]:
    """`first_said` has the break at which each text already stands."""
    place = f"{found.file}:{found.line}"

    def once(text: str) -> str:
        first = first_said.setdefault(text, place)
        return text if first == place else f"as at {first}"

    times = "once" if found.hits == 1 else f"{found.hits} times"
    reached = f", reached {times} in a call" if found.hits else ""
    known_as = f"Dynamo's {found.torch_id}" if found.torch_id else "Dynamo"
    lines = [["kind", f"{found.kind}{reached} ({once(f'{known_as}: {found.message}')})"]]
    if found.library:
        lines.append(["inside", _inside(found)])
    lines.append(["cost", once(COSTS[found.cost].format(found.costs_function)) + _measured(found)])
    lines.append(["fix", once(found.fix + _setting(found.setting, found, tried))])
    for cause in found.also:
        lines.append(["also", f"{cause.kind} ({once(f'Dynamo: {cause.message}')})"])
        if cause.fix != found.fix:
            lines.append(["fix", once(cause.fix + _setting(cause.setting, found, tried))])
    return lines


def recompiles(every: Sequence[Recompile]) -> Iterator[Table]:
    """One table for each fix, the longest stall first, with a line for each recompile."""
    by_fix: dict[tuple[str, str], list[Recompile]] = {}
    for again in every:
        by_fix.setdefault((again.kind, again.fix), []).append(again)
    for group in sorted(by_fix.values(), key=lambda group: -sum(r.stall_s for r in group)):
        rows = []
        for cause in dict.fromkeys(again.cause for again in group):
            rows += [["cause", cause], *(_stall(again) for again in group if again.cause == cause)]
        title = f"{plural(len(group), 'recompile')}: {group[0].kind}"
        yield Table(("why", title), [*rows, ["fix", group[0].fix]], "lw")


def _stall(again: Recompile) -> list[str]:
    caller = f", called from {again.called_from}" if again.called_from else ""
    limit = "; it hit the limit, and such calls now run in eager" if again.hit_limit else ""
    where = f"{again.function} ({again.file}:{again.line}{caller})"
    return [formatting.seconds(again.stall_s), f"{where}{limit}. Guard: {again.guard}"]


def _inside(found: GraphBreak) -> str:
    inner = f", at {found.origin}" if found.origin != f"{found.file}:{found.line}" else ""
    caller = f", reached from {found.called_from}" if found.called_from else ""
    return f"{found.library}{inner}{caller}"


def _measured(found: GraphBreak) -> str:
    if found.ops_outside_graphs is None:
        return ""
    said = f"; {plural(found.ops_outside_graphs, 'op')} outside graphs"
    if found.ops_outside_graphs and found.time_ms is not None:
        said += f", {formatting.significant(found.time_ms)} ms a call"
    if found.host_waits is not None:
        waits = plural(found.host_waits, "time")
        said += f"; the host waits for the GPU {waits}" if found.host_waits else "; no host wait"
    return said


def _setting(setting: str | None, found: GraphBreak, tried: Sequence[SettingTrial]) -> str:
    if not setting:
        return ""
    holding = [trial for trial in tried if setting in trial.settings]
    if not holding:
        return f" Or try `{setting}`, which was not tried here."
    working = [trial for trial in holding if f"{found.file}:{found.line}" in trial.removed]
    if not working:
        return f" `{setting}` was tried, and does not remove it."
    others = ", with the other settings below" if len(working[0].settings) > 1 else ""
    return f" Or `{setting}`, which removed it when tried{others}."


def _trial(trial: SettingTrial, share_now: float) -> Table:
    title = "a setting" if len(trial.settings) == 1 else "the settings together"
    lines = [["with", statement] for statement in trial.settings]
    if not trial.settings:
        title = "compiling the submodules around the breaks, in place of the whole"
        lines = [["with", f"for name in {trial.submodules}: model.get_submodule(name).compile()"]]
    left = _left(trial)
    if round(trial.uncompiled_share or 0, 2) > round(share_now, 2):
        left += f". That is more than the {share_now:.0%} now, so the breaks leave less in eager"
    return Table(("tried", title), [*lines, ["left", left]], "lw")


def _left(trial: SettingTrial) -> str:
    if trial.breaks_left is None:
        return f"unknown, because tracing failed: {trial.failure}"
    places, more = trial.breaks_left[:_MOST_NAMED], len(trial.breaks_left) - _MOST_NAMED
    if more > 0:
        places.append(f"{more} more")
    named = f" ({listing(places)})" if places else ""
    return (
        f"{plural(len(trial.breaks_left), 'break')}{named} and {plural(trial.graphs or 0, 'graph')}"
        f", with {trial.uncompiled_share or 0:.0%} of ops outside them"
    )
