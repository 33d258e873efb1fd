"""The fixes that `breaks` tried: those that won, ready to paste, and a line on each that lost."""

from collections.abc import Iterator, Sequence

from crosspath.base.text import plural, some_of
from crosspath.commands.breaks.records import BreaksResult
from crosspath.records.breaks import Remedy, SettingTrial
from crosspath.reports.document import Block, Bullets, Code, Paragraph

_LEADS = {
    "none": "It changes nothing that the model computes in eager",
    "changes-training": "It changes how the model trains, and not what it computes in eval mode",
    "stops-training": "It is only for a model that you are not training",
    "drops-outputs": "It leaves you to compute {drops} outside the model, and counts those ops",
}
_REMARKS = {"changes-training": "  # changes training"}


def advice(row: BreaksResult) -> Iterator[Block]:
    before = row.trace.as_trial()
    for number, trial in enumerate(_advised(row.settings_tried), 1):
        last = max(trial.remedies, key=lambda remedy: list(_LEADS).index(remedy.effect))
        lead = _LEADS[last.effect].format(drops=some_of(last.drops))
        where = "in place of torch.compile" if trial.submodules else "before torch.compile"
        yield Paragraph(
            f"Fix {number}, tried with Dynamo: {_figures(trial)}, down from {_figures(before)}. "
            f"{lead}. Put this {where}:"
        )
        yield Code("\n".join(map(_line, trial.remedies)), "python")


def what_removed(place: str, tried: Sequence[SettingTrial]) -> str:
    numbers = [str(n) for n, trial in enumerate(_advised(tried), 1) if place in trial.removed]
    return f"fix {' or '.join(numbers)} above removed it" if numbers else ""


def not_advised(row: BreaksResult) -> Iterator[Block]:
    advised = {remedy for trial in _advised(row.settings_tried) for remedy in trial.remedies}
    lost = {
        " with ".join(map(_name, step)): _why(trial)
        for trial in row.settings_tried
        if trial.lost not in (None, "changes-outputs")
        and not advised.issuperset(step := trial.remedies[-trial.added :])
    }
    switches = sum(trial.lost == "changes-outputs" for trial in row.settings_tried)
    if switches:
        lost[f"switching off {plural(switches, 'other guard')}"] = (
            "eager gives other outputs, or none"
        )
    if lost:
        yield Paragraph("Tried, and not advised:")
        yield Bullets([f"{name}: {why}" for name, why in lost.items()])


def _advised(tried: Sequence[SettingTrial]) -> list[SettingTrial]:
    """Of those that need only pasting, the one that leaves least in eager is first."""

    def order(trial: SettingTrial) -> tuple[bool, float]:
        needs_more = any(r.effect in ("stops-training", "drops-outputs") for r in trial.remedies)
        return needs_more, trial.uncompiled_share or 0.0

    return sorted((trial for trial in reversed(tried) if trial.is_advised), key=order)


def _line(remedy: Remedy) -> str:
    if remedy.argument:
        return f"# and call it with {remedy.statement}"
    return remedy.statement + _REMARKS.get(remedy.effect, "")


def _name(remedy: Remedy) -> str:
    if remedy.submodules:
        return f"compiling {plural(len(remedy.submodules), 'submodule')} in place of the whole"
    return remedy.statement


def _figures(trial: SettingTrial) -> str:
    limit = ", up to the limit" if trial.at_recompile_limit else ""
    return (
        f"{plural(len(trial.breaks_left or ()), 'break')}, {trial.uncompiled_share or 0:.1%} of "
        f"ops in eager and {plural(trial.recompiles or 0, 'recompile')}{limit}"
    )


def _why(trial: SettingTrial) -> str:
    if trial.lost == "failed":
        return f"tracing failed: {trial.failure}"
    others = "with other fixes, " if trial.remedies[: -trial.added] else ""
    return f"{others}it left {_figures(trial)}"
