"""The page of `tune`: the winner and why it won, all that was tried, and then its lines."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.base.text import listing, plural
from crosspath.commands.tune.records import TuneResult
from crosspath.records.run import Run
from crosspath.reports import charts, formatting
from crosspath.reports.document import Block, ByFormat, Code, Folded, Paragraph, Table, Verdict
from crosspath.reports.formatting import MISSING
from crosspath.reports.kernel_format import host_parts, limit_name
from crosspath.reports.pages import export as export_page
from crosspath.reports.pages import program as program_page

_HEADER = (
    *("candidate", "verdict", "error", "search ms"),
    *("final ms", "back to back ms", "vs default", "compile", "compiles", "memory"),
)
_LOSSY = ("lower precision", "error", "cosine", "top-1")
_LEGEND = (
    "Final times are from fresh processes, and decide. A ratio beside no final time is from the "
    "search. Candidates share their caches, so later ones compile warm."
)
_STARTUP_HEADER = (
    "remedy",
    "verdict",
    "error",
    "cold start",
    "warm start",
    "steady ms",
    "vs default",
)
_STARTUP_LEGEND = (
    "A start is from a loaded model to its first result, once, in a fresh process. A warm start "
    "has the caches that the cold one left, or only the remedy's own file if it saves one. HTML "
    "and JSON have every remedy's lines."
)
_MOST_KEPT = 4
# The run's `environment["tuning"]`.
About = Mapping[str, Any]


def page(run: Run) -> list[Block]:
    about = run.environment.get("tuning", {})
    if program := run.environment.get("program"):
        panels = formatting.panels(run, "tune", partial(_component, program=program))
        summary = program_page.summary(program, run.results)
        return [summary, *panels, formatting.overlap_footnote(run.results), formatting.footer(run)]
    workload = partial(_for_startup if about.get("for") == "startup" else _workload, about=about)
    panels = formatting.panels(run, "tune", workload)
    return [*panels, formatting.overlap_footnote(run.results), formatting.footer(run)]


def standing(rows: Sequence[TuneResult]) -> str:
    best = next((row for row in rows if row.standing.chosen), None)
    if best is None:
        return "nothing is verified so far"
    return f"best so far, of {len(rows)}: {best.path}, {_against_default(best, rows)}"


def _workload(rows: Sequence[TuneResult], about: About) -> Iterator[Block]:
    best = next((row for row in rows if row.standing.chosen), None)
    yield _verdict(best, rows, about)
    yield _candidates(rows, about)
    yield Paragraph(" ".join(_on_the_search(rows, about)))
    yield from _lower_precisions(rows)
    yield formatting.remarks(rows, _remarks)
    if best and best.summary.snippet:
        yield Paragraph(f"The lines for {best.path}:")
        yield Code(best.summary.snippet, "python")
    elif best and "snippet" in best.missing:
        yield Paragraph(f"There are no lines to copy: {best.missing['snippet']}.")
    if best and best.folder:
        yield from export_page.checks([best.folder])
    yield ByFormat([*_charts(rows, about)])
    yield Paragraph(_LEGEND)


def _component(rows: Sequence[TuneResult], program: About) -> Iterator[Block]:
    parts = (part for each in program["components"] for part in each["parts"])
    own = (part for part in parts if part["name"] == rows[0].model)
    about = next((each["tuning"] for each in own), None) or {}
    yield _candidates(rows, about)
    yield Paragraph(" ".join(_on_the_search(rows, about)))
    yield from _lower_precisions(rows)
    yield formatting.remarks(rows, _remarks)


def _lower_precisions(rows: Sequence[TuneResult]) -> Iterator[Table]:
    lossy = [row for row in rows if row.candidate.is_lossy and row.correctness.error is not None]
    if lossy:
        yield formatting.without_empty_columns(Table(_LOSSY, [*map(_precision, lossy)], "wrrr"))


def _for_startup(rows: Sequence[TuneResult], about: About) -> Iterator[Block]:
    best = next((row for row in rows if row.standing.chosen), None)
    yield _startup_verdict(best, rows)
    ranked = sorted(
        rows, key=lambda r: (not r.standing.chosen, r.compilation.warm_compile_s or math.inf)
    )
    lines = []
    for row in ranked:
        name, status, error, _, steady, _, against, *_ = _cells(row, rows, about)
        starts = (row.compilation.compile_s, row.compilation.warm_compile_s)
        times = [MISSING if took is None else _start(took) for took in starts]
        lines.append([name, status, error, *times, steady, against])
    yield Table(_STARTUP_HEADER, lines, "wlrrrrr", 0 if _has_won(ranked[0], rows) else None)
    if names := listing(about.get("untried_candidates", [])):
        yield Paragraph(f"Not tried, as they were estimated not to fit the budget: {names}.")
    yield formatting.remarks(rows, _remarks)
    if best and best.summary.snippet:
        yield Paragraph(f"The lines for {best.path}:")
        yield Code(best.summary.snippet, "python")
    others = [row for row in ranked if row.is_correct and row.summary.snippet and row is not best]
    yield ByFormat(
        [
            Folded(f"The lines for {r.path}", [Code(r.summary.snippet or "", "python")])
            for r in others
        ]
    )
    yield Paragraph(_STARTUP_LEGEND)


def _start(seconds: float) -> str:
    return f"{formatting.significant(seconds)} s"


def _startup_verdict(best: TuneResult | None, rows: Sequence[TuneResult]) -> Verdict:
    if best is None:
        return Verdict("No remedy can be recommended: none was both verified and timed.", False)
    if not _has_won(best, rows):
        said = "There is no winner: the timing was disturbed. Run it again on a quiet machine."
        return Verdict(said, False)
    own = best.compilation.warm_compile_s or math.inf
    said = f"Use {best.path}: its first result comes after {_start(own)} on a warm start"
    default = next((r.compilation.warm_compile_s for r in rows if r.candidate.is_default), None)
    if default and not best.candidate.is_default:
        said += f", {default / own:.1f}× sooner than default torch.compile's"
    why = "It is the soonest of those whose later calls are not clearly slower than the default's."
    return Verdict(f"{said}.", True, f"{why} {_accuracy(best)}")


def _verdict(best: TuneResult | None, rows: Sequence[TuneResult], about: About) -> Verdict:
    limit = formatting.size(about.get("max_memory_bytes"))
    if best is None and (large := [r for r in rows if r.standing.fits is False and r.needed_bytes]):
        least = min(large, key=lambda row: row.needed_bytes or 0)
        smallest = f"The smallest, {least.path}, needs {formatting.size(least.needed_bytes)}."
        return Verdict(f"No candidate that is right fits in {limit}.", False, smallest)
    if best is None:
        return Verdict("No candidate can be recommended: none was both verified and timed.", False)
    if not best.standing.confirmed:
        said = f"The {standing(rows)}. It has not been timed again; --resume goes on."
        return Verdict(said, False)
    if not _has_won(best, rows):
        said = (
            f"There is no winner: the timing was disturbed. {best.path} was taken on those "
            "figures, so run it again on a quiet machine."
        )
        return Verdict(said, False, _accuracy(best))
    figure = "back to back" if _is_back_to_back(best, about) else "a call"
    time = f"{formatting.significant(_final_ms(best, about))} ms {figure}"
    more = [*_why_it_won(about), _accuracy(best)]
    if best.standing.fits:
        more.append(f"It needs {formatting.size(best.needed_bytes)} of the {limit} allowed.")
    if about.get("for") == "throughput" and not _is_back_to_back(best, about):
        why = best.missing.get("back_to_back_ms", "on the CPU a call returns when it is done")
        more.append(f"Throughput is judged by latency here: {why}.")
    return Verdict(
        f"Use {best.path}: {time}, {_against_default(best, rows)}.", True, " ".join(more)
    )


def _has_won(row: TuneResult, rows: Sequence[TuneResult]) -> bool:
    finalists = [each for each in rows if each.standing.confirmed and each.timing.latency_ms]
    return row.standing.chosen and row.standing.confirmed and all(map(is_comparable, finalists))


def _why_it_won(about: About) -> Iterator[str]:
    if "rivals" not in about:
        yield "Why it won is missing: the run was stored without that."
        return
    tied, slower, no_gain = (
        listing([path for path, outcome in about["rivals"].items() if outcome == wanted])
        for wanted in ("tied", "slower", "no_gain")
    )
    if tied:
        yield f"It won as the simplest of the fastest, in a tie with {tied}."
    elif slower:
        yield f"It won because it is clearly faster than {slower}."
    if no_gain:
        yield f"A change has to beat the default clearly, and {no_gain} did not."
    if not about["rivals"]:
        yield "It won as the only finalist that qualifies."


def _ratio(row: TuneResult, rows: Sequence[TuneResult]) -> Interval | None:
    """A run from an earlier release can hold one that was disturbed."""
    pair = [row, *(each for each in rows if each.candidate.is_default)]
    is_fair = all(map(is_comparable, pair))
    return row.standing.speedup_over_default if is_fair and not row.candidate.is_default else None


def _against_default(row: TuneResult, rows: Sequence[TuneResult]) -> str:
    if row.candidate.is_default:
        return "which is torch.compile as it comes"
    if (ratio := _ratio(row, rows)) is None:
        why = row.missing.get("speedup_over_default", "the timing was disturbed")
        return f"with no ratio to default torch.compile, since {why}"
    if stats.verdict(ratio) == "tie":
        return "a tie with default torch.compile"
    return f"{ratio.median:.2f}× the speed of default torch.compile"


def _accuracy(row: TuneResult) -> str:
    error = formatting.error(row.correctness.error)
    said = f"Its error against {row.correctness.reference} is {error}, "
    said += "at a lower precision" if row.candidate.is_lossy else "with no change of precision"
    passed = [
        plural(count, noun)
        for checks, noun in ((row.calls.steps, "call"), (row.trials, "trial"))
        if (count := sum(check.status == "ok" for check in checks))
    ]
    if row.consecutive.steps_compared:
        passed.append(plural(row.consecutive.steps_compared, "consecutive step"))
    return f"{said}, and it passed {listing(passed)}." if passed else f"{said}."


def _candidates(rows: Sequence[TuneResult], about: About) -> Table:
    def rank(row: TuneResult) -> tuple[bool, bool, float]:
        return (
            not row.standing.chosen,
            not row.standing.confirmed,
            _final_ms(row, about) or math.inf,
        )

    ranked = sorted(rows, key=rank)
    lines = [_cells(row, rows, about) for row in ranked]
    table = Table(_HEADER, lines, "wlrrrrrrrr", 0 if _has_won(ranked[0], rows) else None)
    return formatting.without_empty_columns(table, always=3)


def _cells(row: TuneResult, rows: Sequence[TuneResult], about: About) -> list[str]:
    marks = [
        m
        for m, is_so in (("winner", _has_won(row, rows)), ("default", row.candidate.is_default))
        if is_so
    ]
    status: str = (
        "no effect" if row.status == "ok" and not row.compilation.took_effect else row.status
    )
    status = "too large" if row.standing.fits is False and row.needed_bytes else status
    final = (
        (row.timing.latency_ms, row.timing.back_to_back_ms)
        if row.standing.confirmed
        else (None, None)
    )
    return [
        f"{row.path} ({', '.join(marks)})" if marks else row.path,
        f"{status}, {plural(len(row.findings), 'finding')}" if row.findings else status,
        formatting.error(row.correctness.error),
        *map(formatting.latency, (row.standing.search_ms or _figure(row, about), *final)),
        formatting.speed(_ratio(row, rows)),
        formatting.compile_time(row),
        str(row.compilation.compiles or MISSING) if "traffic" in about else MISSING,
        formatting.size(row.needed_bytes),
    ]


def _precision(row: TuneResult) -> list[str]:
    cosine = (
        MISSING if row.summary.cosine_similarity is None else f"{row.summary.cosine_similarity:.6f}"
    )
    top1 = MISSING if row.summary.top1_agreement is None else f"{row.summary.top1_agreement:.1%}"
    return [row.path, formatting.error(row.correctness.error), cosine, top1]


def _on_the_search(rows: Sequence[TuneResult], about: About) -> Iterator[str]:
    tried, took = f"The search tried {plural(len(rows), 'candidate')}", about.get("took_s")
    yield (
        f"{tried}, in {took:.0f} s of the {round(about['budget_s'], 1):g} s budget."
        if took
        else f"{tried}."
    )
    if traffic := about.get("traffic"):
        yield from _on_the_traffic(traffic)
    if why := about.get("study_failure"):
        timed = "" if traffic else "Only the example is timed, and no buckets are tried. "
        yield f"{timed}No layers are joined, since studying the model in eager failed: {why}."
    if took and took > about["budget_s"]:
        yield "The default, eager and the second timing always run to their end."
    if count := about.get("untried"):
        names = listing(about.get("untried_candidates", []))
        names = names or f"{count} more, whose names the run was stored without"
        yield f"Not tried, as they would not have fitted, by estimate: {names}."
        if rows[0].placement.component is None:
            yield "--resume goes on."
    default = next((row for row in rows if row.candidate.is_default), None)
    if default and default.bottleneck.time_by_limit and is_comparable(default):
        shares = default.bottleneck.time_by_limit.items()
        said = [f"{share:.0%} to {limit_name(default, limit)}" for limit, share in shares]
        yield f"By estimate, the default's time goes {listing(said)}."
    if default and (parts := host_parts(default)):
        yield f"The host binds it, with {parts}."


def _on_the_traffic(traffic: About) -> Iterator[str]:
    yield (
        f"A time is the mean over {traffic['calls']} calls in {traffic['shapes']} shapes, "
        f"from timing {traffic['timed']} of them, weighted as they came."
    )
    for why in traffic["unpadded"]:
        yield f"No buckets for {why}."


def _charts(rows: Sequence[TuneResult], about: About) -> Iterator[charts.Chart | None]:
    timed = [
        (row, ms.median) for row in rows if (ms := row.standing.search_ms or _figure(row, about))
    ]
    for name, title, axis in (
        ("error", "error", "error"),
        ("compile_s", "compile time", "compile s"),
    ):
        marks = {
            row.path: [charts.Point(x, ms, row.path, _has_won(row, rows))]
            for row, ms in timed
            if (x := getattr(row, name))
        }
        caption = f"Time in the search against {title}. A ring marks a winner."
        yield charts.scatter(caption, axis, "ms", marks)


def _remarks(row: TuneResult) -> Iterator[str]:
    if row.status != "ok" or row.findings:
        yield formatting.problem(row)
    if row.blame.location:
        yield formatting.location(row)
    elif "location" in row.missing:
        yield row.missing["location"]
    if kept := row.candidate.kept_in_float32:
        names = [name or "the model's own code" for name in kept[:_MOST_KEPT]]
        names += [f"{len(kept) - _MOST_KEPT} more"] if kept[_MOST_KEPT:] else []
        share = f"{row.candidate.float32_share:.1%} of the weights"
        yield f"keeps {share} in float32: {listing(names)}"
    if row.standing.fits is False and row.needed_bytes is None:
        yield f"not known to fit: {row.missing['peak_memory_bytes']}"
    if "exported" in row.missing:
        yield f"not exported: {row.missing['exported']}"
    if row.placement.taken_back:
        yield "won alone, and was taken back"
    if row.folder and row.placement.component is None:
        yield from export_page.contents(row.exported, row.calls.dynamic_axes)
    for dimension, sizes in row.candidate.buckets.items():
        yield f"pads {dimension} to {', '.join(map(str, sizes))}"
    if formatting.is_noisy(row):  # once, and not for each wave
        yield formatting.NOT_DERIVED
    yield from formatting.without(row, row.warnings, "disturbed", "unsteady")
    if row.standing.chosen and row.placement.component is None:
        yield from export_page.notes(row)


def _is_back_to_back(row: TuneResult, about: About) -> bool:
    return about.get("for") == "throughput" and row.timing.back_to_back_ms is not None


def _figure(row: TuneResult, about: About) -> Interval | None:
    return row.timing.back_to_back_ms if _is_back_to_back(row, about) else row.timing.latency_ms


def _final_ms(row: TuneResult, about: About) -> float | None:
    figure = _figure(row, about)
    return figure.median if figure else None
