"""`generate`: real text on each path, how fast it comes, and whether it is the same."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.commands.generate.paths import paths_to_run, turn_knobs
from crosspath.commands.generate.records import Generate, GenerateResult, TimeTokens, TryLengths
from crosspath.engine import passes
from crosspath.engine.command import Models, Sweep, command
from crosspath.engine.flags import Flag, count
from crosspath.engine.jobs import Job, make_cases, make_jobs, note
from crosspath.engine.model_specs import decoding, with_params
from crosspath.engine.options import (
    COMPILING,
    DEVICE,
    MODEL,
    PATHS,
    SAVING,
    TIMING,
    Settings,
    read_options,
)
from crosspath.engine.passes import compute_speedups
from crosspath.engine.rounding import explain_rounding
from crosspath.engine.schedule import Comparison, Passes, compare
from crosspath.engine.session import open_session
from crosspath.records.case import USUAL_PROMPT, Case, Decoding
from crosspath.records.checks import Trial
from crosspath.records.measurements import Bottleneck
from crosspath.records.run import Run
from crosspath.runtime.protocol import Failure

_ORACLE = "commands.generate.worker.reference:text_reference"
_PROMPT = Flag(
    "For Whisper, a WAV file. Give it again for a batch. Default: the start of a story.",
    "TEXT",
    list[str],
)


@command(
    MODEL,
    DEVICE.plus("autocast", "quantize"),
    PATHS,
    COMPILING.plus("compile_options", "memory"),
    TIMING,
    SAVING.plus("shard"),
)
def generate(
    models: Models,
    prompt: Annotated[str | Sequence[str] | None, _PROMPT] = None,
    *,
    new_tokens: Annotated[int | None, Flag("Default: 64.", "N", int)] = None,
    chat: Annotated[bool, Flag("Put each prompt in the model's chat template.")] = False,
    sweep: Sweep = None,
    **options: Any,
) -> Run:
    """How fast does it write, and is the text the same?

    `sweep` takes `batch` and `seq`, the length of a prompt of random tokens.
    """
    settings = read_options(options)
    how, sizes = _read(prompt, new_tokens, chat, sweep or {}, settings)
    cases: list[Case] = []
    for spec in settings.specs(models):
        is_random = (
            spec.kind != "hf"
            or spec.random_weights
            or "seq" in settings.params
            or how.lengths
            or "seq" in sizes[0]
        )
        prompts = how.prompts or ((USUAL_PROMPT,) if how.chat or not is_random else ())
        specs = [with_params(decoding(spec, replace(how, prompts=prompts)), each) for each in sizes]
        cases += map(turn_knobs, make_cases(specs, settings, partial(paths_to_run, settings, spec)))
    measure: list[Any] = [partial(passes.time, seconds=1.5), _pace, passes.inspect]
    measure += [
        partial(passes.list_kernels, stages=False),
        passes.measure_roofline,
        _try_lengths,
        partial(explain_rounding, first=_write),
    ]
    with open_session("generate", settings) as session:
        jobs = make_jobs(session, (replace(case, oracle=_ORACLE) for case in cases), GenerateResult)
        for job in jobs:
            assert job.case.spec.decoding
            job.row.prompts = list(job.case.spec.decoding.prompts)
            job.row.changes = list(job.case.path.changes)
        compare(session, jobs, Passes[Any](_write, measure, [compute_speedups, _conclude]))
    return session.run


def _read(
    prompt: Any,
    new_tokens: int | None,
    chat: bool,
    sweep: Mapping[str, Sequence[Any]],
    settings: Settings,
) -> tuple[Decoding, list[dict[str, int]]]:
    """Also the sizes of each comparison: a cache is made for one size of batch."""
    prompts = (prompt,) if isinstance(prompt, str) else tuple(prompt or ())
    if not all(isinstance(text, str) and text.strip() for text in prompts):
        raise CrosspathError("a prompt is empty.", "Give each --prompt some text.")
    for key, values in sweep.items():
        if key not in ("batch", "seq") or isinstance(values, str) or not values:
            raise CrosspathError(
                f"generate cannot sweep {key} so.", "Write --sweep batch=1,4 or seq=32,128."
            )
    batches, lengths = (
        list(dict.fromkeys(count(n, f"--sweep {key}") for n in sweep.get(key, ())))
        for key in ("batch", "seq")
    )
    if (prompts or chat) and (lengths or "seq" in settings.params):
        raise CrosspathError(
            "seq is the length of a prompt of random tokens, so it does not go with text.",
            "Leave one of them out.",
        )
    if min(batches or [settings.params.get("batch", len(prompts))]) < len(prompts):
        raise CrosspathError(
            f"{len(prompts)} prompts do not fit in that batch.",
            "Give a larger batch, or fewer prompts.",
        )
    new_tokens = count(64 if new_tokens is None else new_tokens, "--new-tokens")
    if new_tokens < 2:
        raise CrosspathError("--new-tokens is 1, which leaves no decode step.", "Give 2 or more.")
    first = {"seq": lengths[0]} if lengths else {}
    sizes = [first | {"batch": batch} for batch in batches] or [first]
    return Decoding(True, new_tokens, prompts, chat, tuple(lengths[1:])), sizes


def _write(job: Job[Any]) -> None:
    passes.verify(job, Generate(job.artifacts))


def _pace(comparison: Comparison[Any]) -> None:
    comparison.show("timing each token")
    for job in comparison.alive:
        passes.or_missing(job, TimeTokens(), ("first_token_ms",))


def _try_lengths(comparison: Comparison[Any]) -> None:
    for job in comparison.alive:
        if job.case.spec.decoding and job.case.spec.decoding.lengths:
            job.show("trying other lengths of prompt")
            try:
                job.row.lengths = job.ask(TryLengths())
            except Failure as failure:
                job.row.missing["lengths"] = f"measuring it failed: {failure.reason}"
                note(job.row, notice("trials-failed", why=failure.reason))
            for each in job.row.lengths:
                name = f"a prompt of {each.prompt_tokens} tokens"
                job.row.trials.append(Trial(name, status=each.status, reason=each.reason))


def _conclude(comparison: Comparison[GenerateResult]) -> None:
    rows = [job.row for job in comparison.jobs]
    roofline = next((row.bottleneck.roofline for row in rows if row.bottleneck.roofline), None)
    for row in rows:
        # These set one step's kernels against a whole text's latency.
        row.bottleneck = Bottleneck(roofline=row.bottleneck.roofline)
        row.speedups.payback_calls = None
        if row.notice("noise"):
            row.prompts = []
        if (
            roofline
            and row.timing.latency_ms
            and row.token_latency.first_token_ms
            and row.token_latency.bytes_a_token
        ):
            step_ms = (row.timing.latency_ms.median - row.token_latency.first_token_ms) / (
                len(row.generation.tokens[0]) - 1
            )
            row.bandwidth_share = (
                1000 * row.token_latency.bytes_a_token / roofline.bytes_per_s / step_ms
                if step_ms > 0
                else None
            )
        whole = row.token_latency.layer_cache_bytes or 0
        written = [
            k.bytes_written or 0 for k in row.listing.kernels or () if k.low_precision is None
        ]
        if copies := [size for size in written if whole and size and not size % whole]:
            note(row, notice("cache-copied", kernels=len(copies), megabytes=sum(copies) / 1e6))
