"""The report of `generate`."""

import textwrap
from collections.abc import Iterator, Sequence

from crosspath.base.generation import GenerateResult
from crosspath.base.records import RAN, Run
from crosspath.base.text import listing, plural
from crosspath.reports import figures
from crosspath.reports.document import WIDTH, Block, Code, Heading, Paragraph, Table
from crosspath.reports.figures import MISSING, significant
from crosspath.reports.plots import Mark, Plot

_SPEED = (
    "path",
    "verdict",
    "first token ms",
    "token ms",
    "p99 ms",
    "tokens/s",
    "vs eager",
    "of bandwidth",
)
_COSTS = ("path", "error", "text", "compile", "compiles", "memory", "kernels a step")
_LENGTHS = ("path", "prompt", "verdict", "stall", "first token ms", "tokens/s")
_LEGEND = (
    "Token times are with each token waited for. Tokens/s is for the whole text, prompt included, "
    "with one wait at the end. The share of bandwidth is an estimate: it takes each step to read "
    "the weights and the cache once."
)
_GROWS, _MOST_PROMPTS = 1.25, 3


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    advice = {each.workload: each.text for each in run.verdicts}
    for title, rows in figures.by_workload(run.results).items():
        blocks += [Heading(title), Paragraph(_sizes(rows))]
        blocks += [
            Table(_SPEED, [*map(_speed, rows)], "wlrrrrrr"),
            Table(_COSTS, [_costs(row, rows) for row in rows], "wrlrrrr"),
        ]
        if lengths := [cells for row in rows for cells in _lengths(row)]:
            blocks.append(Table(_LENGTHS, lengths, "wrlrrr"))
        blocks += [Paragraph(advice.get(title, "")), *_texts(rows)]
        blocks.append(figures.remarks(rows, {row.path: _remarks(row) for row in rows}))
    blocks += [*_plot(run.results), Paragraph(_LEGEND)]
    if figures.any_compile_overlapped(run.results):
        blocks.append(Paragraph(figures.OVERLAPPED))
    return blocks + figures.footer(run, ("torch", "transformers", "onnxruntime", "jax"))


def _sizes(rows: Sequence[GenerateResult]) -> str:
    row = next((row for row in rows if row.prompt_tokens), None)
    if row is None:
        return ""
    prompts = plural(len(row.tokens), "prompt")
    length = f"{'up to ' * (len(row.tokens) > 1)}{row.prompt_tokens}"
    return f"{prompts} of {length} tokens, and {len(row.tokens[0])} new ones."


def _number(value: float | None) -> str:
    return MISSING if value is None else significant(value)


def _speed(row: GenerateResult) -> list[str]:
    times = (row.first_token_ms, row.token_ms, row.token_p99_ms, row.tokens_per_s)
    share = MISSING if row.bandwidth_share is None else f"{row.bandwidth_share:.0%}"
    return [row.path, row.status, *map(_number, times), figures.speed_of(row), share]


def _against_eager(row: GenerateResult, rows: Sequence[GenerateResult]) -> str:
    """A quantised row's own reference is quantised too, so it is set against the original."""
    if not row.tokens:
        return MISSING
    token = row.departure.token if row.departure else None
    if row.quantize:
        original = next((r for r in rows if r.tokens and not (r.quantize or r.departure)), None)
        if original is None:
            return MISSING
        steps = zip(*(zip(*each.tokens, strict=True) for each in (row, original)), strict=True)
        token = next((n for n, (ours, theirs) in enumerate(steps, 1) if ours != theirs), None)
    return f"parts at token {token}" if token else "eager's"


def _costs(row: GenerateResult, rows: Sequence[GenerateResult]) -> list[str]:
    compile_s = (
        figures.seconds(row.compile_s) + "*" * bool(row.compile_overlapped)
        if row.compile_s
        else MISSING
    )
    return [
        row.path,
        figures.error_of(row),
        _against_eager(row, rows),
        compile_s,
        MISSING if row.compiles is None else str(row.compiles),
        figures.size(row.peak_memory_bytes),
        MISSING if row.kernel_count is None else f"{row.kernel_count} {row.kernel_unit}",
    ]


def _lengths(row: GenerateResult) -> Iterator[list[str]]:
    for each in row.lengths:
        stall = (
            MISSING
            if each.stall_s is None
            else figures.seconds(each.stall_s)
            if each.stall_s
            else "none"
        )
        yield [
            row.path,
            str(each.prompt_tokens),
            each.status,
            stall,
            _number(each.first_token_ms),
            _number(each.tokens_per_s),
        ]


def _texts(rows: Sequence[GenerateResult]) -> Iterator[Block]:
    """Each different text once."""
    for prompt in range(max(len(row.texts) for row in rows)):
        writers: dict[str, list[str]] = {}
        for row in (row for row in rows if row.texts):
            writers.setdefault(row.texts[prompt], []).append(row.path)
        for text, paths in writers.items():
            after = f", after prompt {prompt + 1}" if any(row.texts[1:] for row in rows) else ""
            yield Paragraph(f"From {listing(paths)}{after}:")
            yield Code("\n".join(textwrap.fill(line, WIDTH) for line in text.split("\n")), "text")
        if prompt + 1 == _MOST_PROMPTS and any(row.texts[_MOST_PROMPTS:] for row in rows):
            yield Paragraph("--format json has the other texts.")
            return


def _remarks(row: GenerateResult) -> Iterator[str]:
    if row.status != "ok":
        yield figures.problem(row)
    if found := row.departure:
        cause = "a near-tie" if found.near_tie else "a fault"
        yield (
            f"its text leaves eager's at token {found.token} of prompt {found.prompt}, by {cause}: "
            f"the two tokens' logits are {figures.error(found.gap)} apart"
        )
    if row.token_growth and row.token_growth > _GROWS and not row.disturbed:
        yield f"its last tokens take {row.token_growth - 1:.0%} longer than its first"
    if (row.decode_compiles or 0) > 1:
        yield f"its decode step took {row.decode_compiles} compiles"
    yield from (
        f"at {each.prompt_tokens} tokens, {each.status}: {each.reason}"
        for each in row.lengths
        if each.reason
    )
    yield from row.warnings
    yield from row.notes
    if row.notice("memory-estimated"):
        yield f"memory is an {row.memory_basis}"
    for key, name in {
        "latency_ms": "speed",
        "first_token_ms": "token times",
        "lengths": "other lengths",
    }.items():
        if row.status in RAN and key in row.missing:
            yield f"no {name}: {row.missing[key]}"


def _plot(rows: Sequence[GenerateResult]) -> list[Block]:
    marks = []
    for row in (row for row in rows if row.status == "ok" and row.latency_ms and row.tokens_per_s):
        assert row.latency_ms
        points = [(row.prompt_tokens, row.latency_ms.median, row.tokens_per_s)]
        points += [
            (n.prompt_tokens, n.total_ms or 0, n.tokens_per_s)
            for n in row.lengths
            if n.status == "ok"
        ]
        for length, total_ms, rate in points:
            label = f"{row.model}, {row.path}: batch {len(row.tokens)}, prompt {length}"
            marks.append(Mark(label, total_ms, rate or 0, row.path))
    if len(marks) == len({mark.series for mark in marks}):
        return []
    caption = "Throughput against a whole text's latency, for each batch and length of prompt."
    return [Plot(caption, "ms a text", "tokens/s", marks)]
