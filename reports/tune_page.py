"""The page of `tune`: the winner and its lines, then all that was tried."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from crosspath.base import stats
from crosspath.base.records import Interval, Run
from crosspath.base.text import listing, plural
from crosspath.base.tuning import TuneResult
from crosspath.reports import export_page, figures, notices
from crosspath.reports.document import Block, Code, Heading, Paragraph, Table
from crosspath.reports.figures import MISSING
from crosspath.reports.plots import Mark, Plot

notices.NOTES.update(
    {"shared-compile": "its compile time is that of the row whose graph it shares"}
)
_CONFIRMED = ("in fresh processes", "latency ms", "back to back ms", "vs default", "error")
_SEARCH = ("candidate", "verdict", "error", "cosine", "top-1", "ms", "vs default", "compile")
_LIMITS = {"compute": "matmuls and other compute", "memory": "memory", "launches": "launches"}
_COMPILES = "* Compiled beside others. Candidates share their caches, so later ones start warm."


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    about = run.environment.get("tuning", {})
    for title, rows in figures.by_workload(run.results).items():
        blocks += [
            Heading(title),
            *_winner(rows, about),
            *_search(rows, about),
            *_plots(rows, about),
        ]
        blocks.append(figures.remarks(rows, {row.path: _remarks(row) for row in rows}))
    if figures.any_compile_overlapped(run.results):
        blocks.append(Paragraph(_COMPILES))
    return blocks + figures.footer(run, ("torch", "onnxruntime", "jax"))


def standing(rows: Sequence[TuneResult]) -> str:
    best = next((row for row in rows if row.chosen), None)
    if best is None:
        return "nothing is verified so far"
    return f"best so far, of {len(rows)}: {best.path}, {_against_default(best)}"


def verdict(rows: Sequence[TuneResult], about: Mapping[str, Any]) -> str:
    best = next((row for row in rows if row.chosen), None)
    if best is None:
        return "No candidate can be recommended: none was both verified and timed."
    if not best.confirmed:
        return f"The {standing(rows)}. It has not been timed again; --resume goes on."
    figure = "back to back" if _is_back_to_back(best, about) else "a call"
    time = figures.significant(_figure(best, about).median)
    sentences = [f"Use {best.path}: {time} ms {figure}, {_against_default(best)}.", _accuracy(best)]
    if about.get("for") == "throughput" and not _is_back_to_back(best, about):
        why = best.missing.get("back_to_back_ms", "on the CPU a call returns when it is done")
        sentences.append(f"Throughput is judged by latency here: {why}.")
    if best.disturbed:
        sentences.append(
            "Other work disturbed the timing, so run it again before you rely on that."
        )
    return " ".join(sentences)


def _against_default(row: TuneResult) -> str:
    ratio = row.speedup_over_default
    if row.is_default:
        return "which is torch.compile as it comes"
    if ratio is None:
        return "with no time of default torch.compile to set it against"
    if stats.verdict(ratio) == "tie":
        return "a tie with default torch.compile"
    return f"{ratio.median:.2f}× the speed of default torch.compile"


def _accuracy(row: TuneResult) -> str:
    alike = [f"cosine similarity {row.cosine_similarity:.6f}"] if row.cosine_similarity else []
    alike += [] if row.top1_agreement is None else [f"top-1 agreement {row.top1_agreement:.1%}"]
    others = [
        plural(len(each), noun)
        for each, noun in ((row.steps, "call"), (row.trials, "trial"))
        if each
    ]
    return (
        f"Its error against {row.reference} is {figures.error(row.error)}"
        + (f" ({', '.join(alike)})" if alike and row.is_lossy else "")
        + ("" if row.is_lossy else ", with no change of precision")
        + (f", and it passed {listing(others)}." if others else ".")
    )


def _winner(rows: Sequence[TuneResult], about: Mapping[str, Any]) -> Iterator[Block]:
    yield Paragraph(verdict(rows, about))
    best = next((row for row in rows if row.chosen), None)
    if best and best.snippet:
        yield Code(best.snippet, "python")
    elif best and "snippet" in best.missing:
        yield Paragraph(f"There are no lines to copy: {best.missing['snippet']}.")
    if best and best.folder:
        yield Paragraph(export_page.written(best.folder, best.exported, best.dynamic_axes))
    lines = [
        [
            _name(row),
            *map(figures.latency, (row.latency_ms, row.back_to_back_ms)),
            _speed(row, row.speedup_over_default),
            figures.error(row.error),
        ]
        for row in sorted(
            (row for row in rows if row.confirmed), key=lambda row: _figure(row, about).median
        )
    ]
    if lines:
        yield figures.without_empty_columns(Table(_CONFIRMED, lines, "wrrrr"))


def _search(rows: Sequence[TuneResult], about: Mapping[str, Any]) -> Iterator[Block]:
    default = next((row for row in rows if row.is_default), None)
    said = f"The search tried {plural(len(rows), 'candidate')}"
    if took := about.get("took_s"):
        said += f", and all of it took {took:.0f} s of the {about['budget_s']:g} s budget"
    said += "."
    if took and took > about["budget_s"]:
        said += " The default, eager and the second timing always run to their end."
    if untried := about.get("untried"):
        said += f" There was no time for {untried} more; --resume goes on."
    if default and default.time_by_limit:
        shares = [f"{share:.0%} to {_LIMITS[key]}" for key, share in default.time_by_limit.items()]
        said += f" The default's time goes {listing(shares)}."
    yield Paragraph(said)
    base = _in_search(default, about) if default else None
    ranked = sorted(
        rows, key=lambda r: found.median if (found := _in_search(r, about)) else float("inf")
    )
    lossy = any(row.is_lossy for row in rows)
    lines = [_cells(row, _in_search(row, about), base, lossy) for row in ranked]
    yield figures.without_empty_columns(Table(_SEARCH, lines, "wlrrrrrr"), always=3)


def _cells(row: TuneResult, time: Interval | None, base: Interval | None, lossy: bool) -> list[str]:
    cosine, top1 = (row.cosine_similarity, row.top1_agreement) if lossy else (None, None)
    overlapped = "*" if row.compile_overlapped else ""
    status = "no effect" if row.status == "ok" and not row.took_effect else row.status
    return [
        _name(row),
        f"{status}, {plural(len(found), 'finding')}" if (found := row.findings) else status,
        figures.error(row.error),
        MISSING if cosine is None else f"{cosine:.6f}",
        MISSING if top1 is None else f"{top1:.1%}",
        figures.latency(time),
        _speed(row, stats.ratio(base, time) if base and time else None),
        figures.seconds(row.compile_s) + overlapped if row.compile_s else MISSING,
    ]


def _plots(rows: Sequence[TuneResult], about: Mapping[str, Any]) -> Iterator[Block]:
    timed = [(row, time.median) for row in rows if (time := _in_search(row, about))]
    for title, name in (("error", "error"), ("compile s", "compile_s")):
        marks = [
            Mark(row.path, getattr(row, name), ms, is_ringed=row.chosen)
            for row, ms in sorted(timed, key=lambda pair: pair[1])
            if getattr(row, name)
        ]
        if marks[1:]:
            yield Plot(f"Latency against {title.replace(' s', ' time')}", title, "ms", marks)


def _remarks(row: TuneResult) -> Iterator[str]:
    if row.status != "ok":
        yield figures.problem(row)
    for trial in row.findings[:1]:
        yield f"{trial.status} on the trial with {trial.name}: {trial.reason}"
    if "exported" in row.missing:
        yield f"not exported: {row.missing['exported']}"
    yield from row.warnings
    yield from row.notes if row.chosen else ()


def _name(row: TuneResult) -> str:
    return f"{row.path} (default)" if row.is_default else row.path


def _speed(row: TuneResult, ratio: Interval | None) -> str:
    return MISSING if row.is_default else figures.speed(ratio)


def _is_back_to_back(row: TuneResult, about: Mapping[str, Any]) -> bool:
    return about.get("for") == "throughput" and row.back_to_back_ms is not None


def _figure(row: TuneResult, about: Mapping[str, Any]) -> Interval:
    figure = row.back_to_back_ms if _is_back_to_back(row, about) else row.latency_ms
    assert figure
    return figure


def _in_search(row: TuneResult, about: Mapping[str, Any]) -> Interval | None:
    return row.search_ms or (_figure(row, about) if row.latency_ms else None)
