"""One row of `generate`: compile, judge every step, then find the pace."""

import time
from dataclasses import replace
from statistics import median, quantiles

from torch import Tensor, nn

from crosspath.base.generation import AtLength, Departure, Paced, Written
from crosspath.base.records import OutputCheck
from crosspath.models.decode import KVCache
from crosspath.models.workload import quantised
from crosspath.models.workload.prompts import continuing, left_padded
from crosspath.paths.writing import StepWriter, Writer
from crosspath.runtime import memory
from crosspath.runtime.requests.generating import Pace, TryLengths, Write
from crosspath.worker.checking import result_of_checks, result_of_raising
from crosspath.worker.handlers import handles
from crosspath.worker.judge import Expected, judge, overall, worst_error
from crosspath.worker.text_reference import LOGITS, TextReference
from crosspath.worker.writing import Writing

_STREAMS = 5
_REPEATS_A_LENGTH = 3


@handles
def write(loaded: Writing, request: Write) -> Written:
    found = _compile(loaded, request)
    reference, writer = _reference(loaded), loaded.writer
    loaded.enter("run")
    writer.start(loaded.prompt)
    steps = zip(writer.logits_along(reference.tokens), reference.calls, strict=True)
    found.outputs = [_check(loaded, *pair, number) for number, pair in enumerate(steps, 1)]
    writer.start(loaded.prompt)
    writer.write(loaded.new_tokens)
    tokens = writer.written()
    found.tokens, found.departure = tokens.tolist(), _departure(tokens, reference, found.outputs)
    found.texts = [loaded.maker.prompts.text_of(row) for row in found.tokens]
    found.text, (found.status, found.reason) = found.texts[0], overall(found.outputs, False)
    if first := next(
        (check for check in found.outputs if check.status == found.status != "ok"), None
    ):
        found.reason = f"at token {first.call}, {found.reason}"
    elif found.departure and not found.departure.near_tie:
        found.status = "wrong"
        found.reason = (
            f"its logits are right, but token {found.departure.token} is not their largest"
        )
    facts = loaded.compiled.facts()
    found.notices = [each for each in facts.all_notices() if each.code != "recompiled"]
    found.details, found.took_effect, found.breaks = facts.details, facts.took_effect, facts.breaks
    found.error, found.reference, found.graphs = (
        worst_error(found.outputs),
        reference.name,
        facts.graphs,
    )
    if found.decode_compiles is not None:
        found.decode_compiles += loaded.compiled.compiles() - (found.compiles or 0)
    found.compiles = loaded.compiled.compiles()
    found.weight_bytes = request.plan.model.weight_bytes
    found.quantization_error = request.plan.quantization_error
    return found


@handles
def pace(loaded: Writing, request: Pace) -> Paced:
    streams = (
        loaded.streams[-_STREAMS:]
        if loaded.streams
        else [loaded.time_text(loaded.prompt, True) for _ in range(_STREAMS)]
    )
    found = Paced(prompt_tokens=max(map(len, loaded.maker.prompts.rows)))
    found.first_token_ms = median(stream[0] for stream in streams)
    steps = [ms for stream in streams for ms in stream[1:]]
    found.token_ms, found.token_p99_ms = (
        median(steps),
        quantiles(steps, n=100, method="inclusive")[-1],
    )
    quarter = max(1, loaded.new_tokens // 4)
    early, late = (
        median(ms for s in streams for ms in s[part])
        for part in (slice(1, 1 + quarter), slice(-quarter, None))
    )
    found.token_growth = late / early
    caches = [
        module.keys for module in loaded.workload.module.modules() if isinstance(module, KVCache)
    ]
    found.layer_cache_bytes = caches[0].nbytes
    found.bytes_a_token = _weights_read(loaded.workload.module) + 2 * sum(
        keys.nbytes for keys in caches
    )
    # What is inspected next is one decode step.
    loaded.bound[None] = loaded.compiled.bind(continuing(loaded.prompt))
    return found


@handles
def try_lengths(loaded: Writing, request: TryLengths) -> list[AtLength]:
    return [_at_length(loaded, *pair) for pair in _reference(loaded).at_lengths.items()]


def _reference(loaded: Writing) -> TextReference:
    reference = loaded.reference()
    assert isinstance(reference, TextReference)
    return reference


def _compile(loaded: Writing, request: Write) -> Written:
    """The time is that to the second token, by which both prefill and decode have compiled."""
    loaded.load(request.plan)
    workload, loaded.streams = loaded.workload, []
    loaded.prompt, loaded.loaded_bytes = workload.inputs.args[0], memory.resident_bytes()
    if loaded.case.path.exports:  # a path with one graph has to leave the prompt's length open
        workload.calls = [workload.inputs, continuing(loaded.prompt)]
        loaded.target = replace(loaded.target, open_axes=loaded.case.path.one_graph)
    start = time.perf_counter()
    compiled = loaded.compiled = loaded.path_module.prepare(workload, loaded.target)
    writer = loaded.writer = compiled if isinstance(compiled, Writer) else StepWriter(compiled)
    writer.start(loaded.prompt)
    writer.write(2 if writer is not compiled else loaded.new_tokens)
    seconds = time.perf_counter() - start
    found = Written(compiles=compiled.compiles(), compile_s=seconds if compiled.compiles() else 0.0)
    # One of them is the prompt's, unless one graph serves both.
    if writer is not compiled:
        found.decode_compiles = compiled.compiles() - (compiled.compiles() > 1)
    return found


def _check(loaded: Writing, logits: Tensor, expected: Expected, number: int) -> OutputCheck:
    like = expected.eager[LOGITS]
    # The library's `generate` hands its logits out in float32.
    own = (
        logits.to(like.dtype)
        if loaded.writer is loaded.compiled and isinstance(like, Tensor)
        else logits
    )
    (check,) = judge({LOGITS: own}, expected, loaded.tolerance, number)
    return check


def _departure(
    tokens: Tensor, reference: TextReference, checks: list[OutputCheck]
) -> Departure | None:
    differs = (tokens != reference.tokens).T.nonzero()
    if not len(differs):
        return None
    step, row = differs[0].tolist()
    truth, check = reference.calls[step].truth[LOGITS], checks[step]
    assert isinstance(truth, Tensor)
    own, eagers = int(tokens[row, step]) % truth.shape[1], reference.tokens[row, step]
    gap = float((truth[row, eagers] - truth[row, own]).abs() / truth.abs().max())
    # Each of the two logits may be off by the allowed error.
    return Departure(
        row + 1, step + 1, gap, check.status == "ok" and gap <= 2 * (check.max_allowed or 0)
    )


def _weights_read(module: nn.Module) -> int:
    """Of an embedding's table a step reads one row, unless the head shares it."""
    users = [(m, p) for m in module.modules() for p in m.parameters(recurse=False)]
    read = {id(p) for m, p in users if not isinstance(m, nn.Embedding)}
    tables = {id(p): p for _, p in users if id(p) not in read}
    return quantised.stored_bytes(module) - sum(table.nbytes for table in tables.values())


def _at_length(loaded: Writing, length: int, expected: Expected) -> AtLength:
    prompt, compiles = (
        left_padded(loaded.maker.prompts.random(length)).to(loaded.target.device),
        loaded.compiled.compiles(),
    )
    try:
        start = time.perf_counter()
        loaded.time_text(prompt, streaming=False)
        first_text = time.perf_counter() - start
        compiled = loaded.compiled.compiles() > compiles
        total_ms = median(sum(loaded.time_text(prompt, False)) for _ in range(_REPEATS_A_LENGTH))
        first_ms = median(loaded.time_text(prompt, True)[0] for _ in range(_REPEATS_A_LENGTH))
        loaded.writer.start(prompt)
        forced = prompt.new_zeros(len(prompt), loaded.new_tokens)
        check = _check(loaded, next(loaded.writer.logits_along(forced)), expected, 1)
    except Exception as error:
        return AtLength(prompt_tokens=length, **vars(result_of_raising(error, expected)))
    found = AtLength(prompt_tokens=length, **vars(result_of_checks([check])))
    found.stall_s = max(0.0, first_text - total_ms / 1000) if compiled else 0.0
    found.first_token_ms, found.total_ms = first_ms, total_ms
    found.tokens_per_s = 1000 * len(prompt) * loaded.new_tokens / total_ms
    return found
