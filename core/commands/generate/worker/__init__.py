"""One row of `generate`: compile, judge every step by teacher forcing, then time the tokens."""

import gc
import time
from dataclasses import replace
from itertools import pairwise
from statistics import median, quantiles

import torch
from torch import Tensor, nn

from crosspath.commands.generate.records import (
    Divergence,
    Generate,
    Generation,
    PromptLength,
    TimeTokens,
    TokenLatency,
    TryLengths,
)
from crosspath.commands.generate.worker.reference import LOGITS, TextReference
from crosspath.models.decode import KVCache
from crosspath.models.workload import quantised
from crosspath.models.workload.prompts import continuing, left_padded
from crosspath.paths.decoding import Decoder, StepDecoder
from crosspath.records.checks import OutputCheck
from crosspath.runtime import memory
from crosspath.verify.check_call import result_of_checks, result_of_raising
from crosspath.verify.judge import Expected, judge, overall, worst_error
from crosspath.worker.runner import LoadedCase

_STREAMS = 5
_REPEATS_A_LENGTH = 3


class DecodeRunner(LoadedCase):
    decoder: Decoder
    prompt: Tensor
    # For each text whose tokens were waited for, each token's milliseconds.
    streams: list[list[float]]

    @property
    def new_tokens(self) -> int:
        assert self.case.spec.decoding
        return self.case.spec.decoding.new_tokens

    def time_text(self, prompt: Tensor, streaming: bool) -> list[float]:
        """Milliseconds for each token if they are streamed, and otherwise for the whole."""
        self.decoder.start(prompt)
        if self.target.on_gpu:
            torch.accelerator.synchronize()
        gc.disable()
        try:
            moments = [time.perf_counter()]

            def mark() -> None:
                moments.append(time.perf_counter())

            self.decoder.write(self.new_tokens, mark if streaming else None)
            if not streaming:
                mark()
        finally:
            gc.enable()
        return [1000 * (after - before) for before, after in pairwise(moments)]

    def time_calls(self, seconds: float, step: int | None) -> list[float]:
        # On the CPU a step returns when it is done, so waiting for each costs nothing.
        streaming, compiles = not self.target.on_gpu, self.compiled.compiles()
        times = self.time_text(self.prompt, streaming)
        if self.compiled.compiles() > compiles:
            return []
        self.streams += [times] * streaming
        return [sum(times)]


def generate(loaded: DecodeRunner, request: Generate) -> Generation:
    found = _compile(loaded, request)
    reference, decoder = _reference(loaded), loaded.decoder
    loaded.enter("run")
    decoder.start(loaded.prompt)
    steps = zip(decoder.logits_along(reference.tokens), reference.calls, strict=True)
    found.outputs = [_check(loaded, *pair, number) for number, pair in enumerate(steps, 1)]
    decoder.start(loaded.prompt)
    decoder.write(loaded.new_tokens)
    tokens = decoder.written()
    found.tokens, found.departure = tokens.tolist(), _divergence(tokens, reference, found.outputs)
    found.texts = [loaded.loader.prompts.text_of(row) for row in found.tokens]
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
    found.weight_bytes = request.artifacts.model.weight_bytes
    found.quantization_error = request.artifacts.quantization_error
    return found


def time_tokens(loaded: DecodeRunner, request: TimeTokens) -> TokenLatency:
    streams = (
        loaded.streams[-_STREAMS:]
        if loaded.streams
        else [loaded.time_text(loaded.prompt, True) for _ in range(_STREAMS)]
    )
    found = TokenLatency(prompt_tokens=max(map(len, loaded.loader.prompts.rows)))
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


def try_lengths(loaded: DecodeRunner, request: TryLengths) -> list[PromptLength]:
    return [_at_length(loaded, *pair) for pair in _reference(loaded).at_lengths.items()]


def _reference(loaded: DecodeRunner) -> TextReference:
    reference = loaded.reference()
    assert isinstance(reference, TextReference)
    return reference


def _compile(loaded: DecodeRunner, request: Generate) -> Generation:
    """The time is that to the second token, by which both prefill and decode have compiled."""
    loaded.load(request.artifacts)
    workload, loaded.streams = loaded.workload, []
    loaded.prompt, loaded.loaded_bytes = workload.inputs.args[0], memory.resident_bytes()
    if loaded.case.path.exports:  # a path with one graph has to leave the prompt's length open
        workload.calls = [workload.inputs, continuing(loaded.prompt)]
        loaded.target = replace(loaded.target, open_axes=loaded.case.path.one_graph)
    start = time.perf_counter()
    compiled = loaded.compiled = loaded.path_module.prepare(workload, loaded.target)
    decoder = loaded.decoder = compiled if isinstance(compiled, Decoder) else StepDecoder(compiled)
    decoder.start(loaded.prompt)
    decoder.write(2 if decoder is not compiled else loaded.new_tokens)
    seconds = time.perf_counter() - start
    found = Generation(
        compiles=compiled.compiles(), compile_s=seconds if compiled.compiles() else 0.0
    )
    # One of them is the prompt's, unless one graph serves both.
    if decoder is not compiled:
        found.decode_compiles = compiled.compiles() - (compiled.compiles() > 1)
    return found


def _check(loaded: DecodeRunner, logits: Tensor, expected: Expected, number: int) -> OutputCheck:
    like = expected.eager[LOGITS]
    # The library's `generate` hands its logits out in float32.
    own = (
        logits.to(like.dtype)
        if loaded.decoder is loaded.compiled and isinstance(like, Tensor)
        else logits
    )
    (check,) = judge({LOGITS: own}, expected, loaded.tolerance, number)
    return check


def _divergence(
    tokens: Tensor, reference: TextReference, checks: list[OutputCheck]
) -> Divergence | None:
    differs = (tokens != reference.tokens).T.nonzero()
    if not len(differs):
        return None
    step, row = differs[0].tolist()
    truth, check = reference.calls[step].truth[LOGITS], checks[step]
    assert isinstance(truth, Tensor)
    own, eagers = int(tokens[row, step]) % truth.shape[1], reference.tokens[row, step]
    gap = float((truth[row, eagers] - truth[row, own]).abs() / truth.abs().max())
    # Each of the two logits may be off by the allowed error.
    return Divergence(
        row + 1, step + 1, gap, check.status == "ok" and gap <= 2 * (check.max_allowed or 0)
    )


def _weights_read(module: nn.Module) -> int:
    """Of an embedding's table a step reads one row, unless the head shares it."""
    users = [(m, p) for m in module.modules() for p in m.parameters(recurse=False)]
    read = {id(p) for m, p in users if not isinstance(m, nn.Embedding)}
    tables = {id(p): p for _, p in users if id(p) not in read}
    return quantised.stored_bytes(module) - sum(table.nbytes for table in tables.values())


def _at_length(loaded: DecodeRunner, length: int, expected: Expected) -> PromptLength:
    prompt, compiles = (
        left_padded(loaded.loader.prompts.random(length)).to(loaded.target.device),
        loaded.compiled.compiles(),
    )
    try:
        start = time.perf_counter()
        loaded.time_text(prompt, streaming=False)
        first_text = time.perf_counter() - start
        compiled = loaded.compiled.compiles() > compiles
        total_ms = median(sum(loaded.time_text(prompt, False)) for _ in range(_REPEATS_A_LENGTH))
        first_ms = median(loaded.time_text(prompt, True)[0] for _ in range(_REPEATS_A_LENGTH))
        loaded.decoder.start(prompt)
        forced = prompt.new_zeros(len(prompt), loaded.new_tokens)
        check = _check(loaded, next(loaded.decoder.logits_along(forced)), expected, 1)
    except Exception as error:
        return PromptLength(prompt_tokens=length, **vars(result_of_raising(error, expected)))
    found = PromptLength(prompt_tokens=length, **vars(result_of_checks([check])))
    found.stall_s = max(0.0, first_text - total_ms / 1000) if compiled else 0.0
    found.first_token_ms, found.total_ms = first_ms, total_ms
    found.tokens_per_s = 1000 * len(prompt) * loaded.new_tokens / total_ms
    return found
