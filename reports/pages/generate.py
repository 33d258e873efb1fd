"""The report of `generate`."""

from collections.abc import Iterator, Sequence
from functools import partial

from crosspath.analysis.comparability import is_comparable
from crosspath.base.text import listing, plural
from crosspath.commands.generate.records import GenerateResult
from crosspath.records.checks import RAN
from crosspath.records.run import Run
from crosspath.reports import charts, formatting
from crosspath.reports.document import Block, ByFormat, Code, Paragraph, Table
from crosspath.reports.formatting import MISSING

_SPEED = (
    *("path", "verdict", "first token ms", "token ms", "p99 ms"),
    *("tokens/s", "vs eager", "of bandwidth"),
)
_COSTS = ("path", "error", "text", "compile", "compiles", "memory", "kernels a step")
_LENGTHS = ("path", "prompt", "verdict", "stall", "first token ms", "tokens/s")
_LEGEND = (
    "Token times are with each token waited for. Tokens/s is for the whole text, prompt included, "
    "with one wait at the end. The share of bandwidth is an estimate: it takes each step to read "
    "the weights and the cache once."
)
_FIGURE_NAMES = {"latency_ms": "speed", "first_token_ms": "token times", "lengths": "other lengths"}
_GROWS, _MOST_PROMPTS = 1.25, 3


def page(run: Run) -> list[Block]:
    return [
        *formatting.panels(run, "generate", partial(_workload, run)),
        ByFormat([_chart(run.results)]),
        Paragraph(_LEGEND),
        formatting.overlap_footnote(run.results),
        formatting.footer(run),
    ]


def _workload(run: Run, rows: Sequence[GenerateResult]) -> Iterator[Block]:
    verdict, use = formatting.advice(run, rows)
    winner = next((index for index, row in enumerate(rows) if row.path == use), None)
    yield verdict
    yield Table(_SPEED, [_speed(row, row.path == use) for row in rows], "wlrrrrrr", winner)
    yield Table(_COSTS, [_costs(row, rows) for row in rows], "wrlrrrr")
    if lengths := [cells for row in rows for cells in _lengths(row)]:
        yield Table(_LENGTHS, lengths, "wrlrrr")
    if writers := [row for row in rows if row.generation.texts]:
        yield from _texts(writers)
    yield formatting.remarks(rows, _remarks)


def _speed(row: GenerateResult, has_won: bool) -> list[str]:
    times = (
        row.token_latency.first_token_ms,
        row.token_latency.token_ms,
        row.token_latency.token_p99_ms,
        row.timing.tokens_per_s,
    )
    share = formatting.percent(row.bandwidth_share if is_comparable(row) else None)
    name = f"{row.path} (winner)" if has_won else row.path
    return [name, row.status, *map(formatting.significant, times), formatting.speed_of(row), share]


def _against_eager(row: GenerateResult, rows: Sequence[GenerateResult]) -> str:
    """A quantized row's own reference is quantized too, so it is set against the original."""
    if not row.generation.tokens:
        return MISSING
    token = row.generation.departure.token if row.generation.departure else None
    if row.quantize:
        original = next(
            (r for r in rows if r.generation.tokens and not (r.quantize or r.generation.departure)),
            None,
        )
        if original is None:
            return MISSING
        steps = zip(
            *(zip(*each.generation.tokens, strict=True) for each in (row, original)), strict=True
        )
        token = next((n for n, (ours, theirs) in enumerate(steps, 1) if ours != theirs), None)
    return f"parts at token {token}" if token else "eager's"


def _costs(row: GenerateResult, rows: Sequence[GenerateResult]) -> list[str]:
    return [
        row.path,
        formatting.error_of(row),
        _against_eager(row, rows),
        formatting.compile_time(row),
        MISSING if row.compilation.compiles is None else str(row.compilation.compiles),
        formatting.size(row.profile.peak_memory_bytes),
        MISSING
        if row.profile.kernel_count is None
        else f"{row.profile.kernel_count} {row.profile.kernel_unit}",
    ]


def _lengths(row: GenerateResult) -> Iterator[list[str]]:
    for each in row.lengths:
        stall = MISSING if each.stall_s is None else "none"
        if each.stall_s:
            stall = formatting.seconds(each.stall_s)
        speeds = map(formatting.significant, (each.first_token_ms, each.tokens_per_s))
        yield [row.path, str(each.prompt_tokens), each.status, stall, *speeds]


def _texts(rows: Sequence[GenerateResult]) -> Iterator[Block]:
    """Each prompt, and each different text that follows it once."""
    first, count = rows[0], len(rows[0].generation.texts)
    longest = next(
        (row.token_latency.prompt_tokens for row in rows if row.token_latency.prompt_tokens), None
    )
    length = f" of {'up to ' if count > 1 else ''}{longest} tokens" if longest else ""
    new = f"{len(first.generation.tokens[0])} new {'ones' if length else 'tokens'}"
    sizes = f"{plural(count, 'prompt')}{length}, and {new}."
    if first.notice("noise"):
        yield Paragraph(f"{sizes} --format json has what was written.")
        return
    if not first.prompts and first.generation.texts[0] == " ".join(
        map(str, first.generation.tokens[0])
    ):
        yield Paragraph(f"{sizes} Prompts are random tokens; --format json has the ids written.")
        return
    prompts = first.prompts
    yield Paragraph(sizes if prompts else f"{sizes} The run was stored without its prompts.")
    # A batch that is larger than the list of prompts goes round it.
    distinct = len(prompts) if prompts else count
    for index in range(min(distinct, _MOST_PROMPTS)):
        number = f" {index + 1}" if distinct > 1 else ""
        if prompts:
            yield Paragraph(f"Prompt{number}:")
            yield Code(prompts[index], "text", wraps=True)
        for text in dict.fromkeys(row.generation.texts[index] for row in rows):
            paths = listing([row.path for row in rows if row.generation.texts[index] == text])
            yield Paragraph(f"From {paths}, after prompt{number}:" if number else f"From {paths}:")
            yield (
                Code(text, "text", wraps=True) if text.strip() else Paragraph("(white space only)")
            )
    if distinct > _MOST_PROMPTS:
        yield Paragraph("--format json has the other texts.")


def _remarks(row: GenerateResult) -> Iterator[str]:
    if row.status != "ok":
        yield formatting.problem(row)
    if found := row.generation.departure:
        cause = "a near-tie" if found.near_tie else "a fault"
        yield (
            f"its text leaves eager's at token {found.token} of prompt {found.prompt}, by {cause}: "
            f"the two tokens' logits are {formatting.error(found.gap)} apart"
        )
    if (
        row.token_latency.token_growth
        and row.token_latency.token_growth > _GROWS
        and is_comparable(row)
    ):
        yield f"its last tokens take {row.token_latency.token_growth - 1:.0%} longer than its first"
    if (row.generation.decode_compiles or 0) > 1:
        yield f"its decode step took {row.generation.decode_compiles} compiles"
    lengths_by_reason: dict[str, list[str]] = {}
    for each in row.lengths:
        if each.reason:
            reason = f"{each.status}: {each.reason}"
            lengths_by_reason.setdefault(reason, []).append(str(each.prompt_tokens))
    for reason, lengths in lengths_by_reason.items():
        yield f"at {listing(lengths)} tokens, {reason}"
    yield from row.warnings
    yield from row.notes
    if row.notice("memory-estimated"):
        yield f"memory is an {row.profile.memory_basis}"
    for key, name in _FIGURE_NAMES.items():
        if row.status in RAN and key in row.missing:
            yield f"no {name}: {row.missing[key]}"


def _chart(rows: Sequence[GenerateResult]) -> charts.Chart | None:
    marks: dict[str, list[charts.Point]] = {}
    for row in rows:
        if row.status != "ok" or row.timing.latency_ms is None:
            continue
        others = [
            (n.prompt_tokens, n.total_ms, n.tokens_per_s) for n in row.lengths if n.status == "ok"
        ]
        for length, ms, rate in [
            (
                row.token_latency.prompt_tokens,
                row.timing.latency_ms.median,
                row.timing.tokens_per_s,
            ),
            *others,
        ]:
            label = f"{row.model}, {row.path}: batch {len(row.generation.tokens)}, prompt {length}"
            if ms and rate:
                marks.setdefault(row.path, []).append(charts.Point(ms, rate, label))
    if all(len(own) == 1 for own in marks.values()):
        return None
    caption = "Throughput against a whole text's latency, for each batch and length of prompt."
    return charts.scatter(caption, "ms a text", "tokens/s", marks)
