"""The report of `breaks`, and the tables of breaks and recompiles that others share."""

from collections.abc import Sequence

from crosspath.base.break_records import GraphBreak, Recompile, SettingTrial
from crosspath.base.records import BreaksResult, Run
from crosspath.base.text import listing, plural
from crosspath.reports import figures
from crosspath.reports.document import Block, Heading, Paragraph, Table
from crosspath.reports.figures import COSTS

_MOST_NAMED = 3


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, (row, *_) in figures.by_workload(run.results).items():
        blocks += [Heading(title), Paragraph(summary(row))]
        blocks += [site(found, row.settings_tried) for found in row.breaks or ()]
        blocks += afterword(row)
        blocks.append(figures.remarks([row], {row.path: row.warnings + row.notes}))
    return blocks + figures.footer(run, ["torch"])


def summary(row: BreaksResult) -> str:
    if row.breaks is None or row.graphs is None:
        return f"Its breaks are unknown: {figures.problem(row)}."
    gradients = "with gradients" if row.train else "under no_grad"
    return (
        f"{plural(len(row.breaks), 'break')} and {plural(row.graphs, 'graph')}, in {row.mode} mode "
        f"{gradients}. {row.ops_outside_graphs} of {plural(row.ops or 0, 'op')} "
        f"({row.uncompiled_share or 0:.0%}) ran outside any graph."
    )


def afterword(row: BreaksResult) -> list[Block]:
    blocks: list[Block] = []
    if any(found.time_ms is not None for found in row.breaks or ()):
        blocks.append(Paragraph(f"The costliest is first. {how_measured('3 calls')}"))
    blocks += [
        Paragraph(f"{figures.capitalised(why)}.") for why in [row.missing.get("time_ms")] if why
    ]
    for trial in row.settings_tried:
        blocks.append(_trial(trial, row.uncompiled_share or 0))
    return blocks


def how_measured(calls: str) -> str:
    return (
        f"A time is that of the ops outside graphs, each timed alone in eager, as the median of "
        f"{calls}. It is not what a fix would save."
    )


def explanation(found: GraphBreak, tried: Sequence[SettingTrial] = ()) -> list[list[str]]:
    times = "once" if found.hits == 1 else f"{found.hits} times"
    reached = f", reached {times} in a call" if found.hits else ""
    known_as = f"Dynamo's {found.torch_id}" if found.torch_id else "Dynamo"
    lines = [["kind", f"{found.kind}{reached} ({known_as}: {found.message})"]]
    if found.library:
        lines.append(["inside", _inside(found)])
    lines.append(["cost", COSTS[found.cost].format(found.costs_function) + _measured(found)])
    lines.append(["fix", found.fix + _setting(found.setting, found, tried)])
    for cause in found.also:
        lines.append(["also", f"{cause.kind} (Dynamo: {cause.message})"])
        if cause.fix != found.fix:
            lines.append(["fix", cause.fix + _setting(cause.setting, found, tried)])
    return lines


def site(found: GraphBreak, tried: Sequence[SettingTrial] = ()) -> Table:
    rows = [["source", found.source or "(not available)"], *explanation(found, tried)]
    return Table(["where", f"{found.file}:{found.line} in {found.function}"], rows, "lw")


def recompiles(every: Sequence[Recompile]) -> list[Block]:
    """One table for each cause, the longest stall first, with a line for each recompile."""
    by_cause: dict[tuple[str, str], list[Recompile]] = {}
    for again in every:
        by_cause.setdefault((again.kind, again.fix), []).append(again)
    tables: list[Block] = []
    for group in sorted(by_cause.values(), key=lambda group: -sum(r.stall_s for r in group)):
        rows, said = [], ""
        for again in group:
            rows += [["cause", again.cause]] * (again.cause != said)
            said = again.cause
            place = f"{again.file}:{again.line}"
            place += f", called from {again.called_from}" if again.called_from else ""
            limit = "; it hit the limit, and such calls now run in eager" * again.hit_limit
            where = f"{again.function} ({place}){limit}. Guard: {again.guard}"
            rows.append([figures.seconds(again.stall_s), where])
        title = f"{plural(len(group), 'recompile')}: {group[0].kind}"
        tables.append(Table(("why", title), [*rows, ["fix", group[0].fix]], "lw"))
    return tables


def _inside(found: GraphBreak) -> str:
    inner = f", at {found.origin}" if found.origin != f"{found.file}:{found.line}" else ""
    caller = f", reached from {found.called_from}" if found.called_from else ""
    return f"{found.library}{inner}{caller}"


def _measured(found: GraphBreak) -> str:
    if found.ops_outside_graphs is None:
        return ""
    said = f"; {plural(found.ops_outside_graphs, 'op')} outside graphs"
    if found.ops_outside_graphs and found.time_ms is not None:
        said += f", {figures.significant(found.time_ms)} ms a call"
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
    others = ", with the other settings below" * (len(working[0].settings) > 1)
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
    named = f" ({listing([*places, *[f'{more} more'] * (more > 0)])})" if places else ""
    return (
        f"{plural(len(trial.breaks_left), 'break')}{named} and {plural(trial.graphs or 0, 'graph')}"
        f", with {trial.uncompiled_share or 0:.0%} of ops outside them"
    )
