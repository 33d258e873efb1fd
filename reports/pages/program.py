"""The top of the page of `tune -- COMMAND`: the program before and after, and its components."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from crosspath.base.stats import MARGIN
from crosspath.base.text import listing, plural, some_of
from crosspath.commands.tune.records import TuneResult
from crosspath.reports import formatting, notices
from crosspath.reports.document import Block, Bullets, Code, Panel, Paragraph, Table, Verdict
from crosspath.reports.formatting import MISSING

_HEADER = ("component", "share", "calls", "swapped in", "before s", "after s")
_MOST_COMPONENTS = 12
# The run's `environment["program"]`.
About = Mapping[str, Any]


def summary(program: About, rows: Sequence[TuneResult]) -> Panel:
    return Panel("tune", shlex.join(program["command"]), [*_blocks(program, rows)])


def _blocks(program: About, rows: Sequence[TuneResult]) -> Iterator[Block]:
    components = program.get("components", [])
    swapped = [each for each in components if each["winner"]]
    yield _verdict(program, [part for each in swapped for part in each["parts"] if part["winner"]])
    table = Table(_HEADER, [*map(_cells, components[:_MOST_COMPONENTS])], "wrrlrr")
    yield formatting.without_empty_columns(table, always=3)
    reasons: dict[str, list[str]] = {}
    for each in components:
        for name, why in _remarks(each, rows):
            reasons.setdefault(why, []).append(name)
    yield Bullets([f"{some_of(names)}: {why}" for why, names in reasons.items()])
    if program["before_s"] is None:
        return
    yield Paragraph(" ".join(_on_the_runs(program, bool(swapped))))
    if swapped and program["folder"]:
        roots = dict.fromkeys(each["component"].partition(".")[0].split()[0] for each in swapped)
        file = str(Path(program["folder"], "apply.py"))
        lines = "".join(f"runpy.run_path({file!r})['apply']({root})\n" for root in roots)
        yield Paragraph("Add to your program, once the model is loaded:")
        yield Code(f"import runpy\n{lines}", "python")
    elif swapped:
        yield Paragraph("With `--to DIR`, it writes the parts, and an apply.py that swaps them in.")


def _verdict(program: About, swapped: Sequence[About]) -> Verdict:
    before, after = program["before_s"], program["after_s"]
    if before is None:
        return Verdict("There is no verdict: the run ended before the winners were tried.", False)
    if not swapped:
        return Verdict(f"Nothing is swapped: the program's models take {_time(before)}.", False)
    times = (
        f"{_time(before)} before, and {_time(after)} with {plural(len(swapped), 'part')} swapped"
    )
    is_clear = min(program["before_runs_s"]) > max(program["after_runs_s"])
    is_good = False
    if program["disturbed"]:
        said = f"It took {times}. There is no ratio: other work disturbed the timing."
    elif is_clear and before > MARGIN * after:
        said, is_good = f"The program is {before / after:.2f}× as fast: {times}.", True
    else:
        said = f"The program is not clearly faster: {times}."
    return Verdict(
        said, is_good and bool(program["same_output"]), " ".join(_on_the_output(program))
    )


def _on_the_output(program: About) -> Iterator[str]:
    compared = program["compared"]
    same = [plural(lines, "printed line")] if (lines := compared["printed_lines"]) else []
    if compared["returns"]:
        error = compared["error"]
        within = f", to {formatting.error(error)} where {compared['tolerance']:.1g} is allowed"
        same.append(
            f"{plural(compared['returns'], 'result')} of its models{within if error else ''}"
        )
    if same:
        yield f"Its output is the same: {listing(same)}."
    else:
        yield "Its output could not be compared, but only the calls of the swaps."
    counts = {"printed line": compared["varying_lines"], "result": compared["varying_returns"]}
    if varying := [plural(count, noun) for noun, count in counts.items() if count]:
        yield f"What varies without any swap, in {listing(varying)}, is not compared."


def _remarks(component: About, rows: Sequence[TuneResult]) -> Iterator[tuple[str, str]]:
    if component["left_alone"]:
        yield component["component"], f"left alone: {component['left_alone']}"
    swapped = sum(part.get("swapped_calls", 0) for part in component["parts"])
    for part in component["parts"]:
        name = part["name"]
        taken_back = [row for row in rows if row.model == name and row.placement.taken_back]
        for row in taken_back:
            yield name, f"{row.path} was taken back: {row.placement.taken_back}"
        if part["left_alone"] and not taken_back:
            yield name, f"left alone: {part['left_alone']}"
        elif "swapped_calls" in part:
            yield name, _on_a_swap(part, leaves_some=swapped < component["calls"])
            said = (n for r in rows if r.model == name and r.standing.chosen for n in r.notices)
            yield from ((name, notices.sentence(n)) for n in said if n.code == "no-cudnn-attention")


def _on_a_swap(part: About, leaves_some: bool) -> str:
    rest = ", and some go to the original" if leaves_some else ""
    error = f", to {formatting.error(part['error'])}" if part["error"] else ""
    return (
        f"{part['winner']} takes {plural(part['swapped_calls'], 'call')}{rest}. "
        f"It was checked against the original on {part['checked_calls']}, and matched{error}"
    )


def _on_the_runs(program: About, is_swapped: bool) -> Iterator[str]:
    yield "Times run from the first call of a model to the last."
    runs = {"before": program["before_runs_s"], "after": program["after_runs_s"]}
    if is_swapped and len(runs["before"]) == len(runs["after"]) == 1:
        yield "Each is from one run."
    elif is_swapped:
        each = (f"{', '.join(map(formatting.significant, s))} s {when}" for when, s in runs.items())
        yield f"They are the medians of {'; and '.join(each)}."
    compiling = f", and swapping {_time(program['compile_s'])}" if is_swapped else ""
    yield f"Apart from them, loading takes {_time(program['loading_s'])}{compiling}."
    yield (
        f"The program ran {plural(program['runs'], 'time')}, and all this took "
        f"{program['took_s']:.0f} s of the {program['budget_s']:g} s budget."
    )


def _cells(component: About) -> list[str]:
    before, after = (
        component.get("before_s"),
        component.get("after_s") if component["winner"] else None,
    )
    return [
        component["component"],
        formatting.percent(component["share"]),
        str(component["calls"]),
        component["winner"] or MISSING,
        *map(formatting.significant, (before, after)),
    ]


def _time(seconds: float) -> str:
    return f"{formatting.significant(seconds)} s"
