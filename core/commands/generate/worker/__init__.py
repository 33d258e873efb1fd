"""One row of `generate`: compile, judge every step by teacher forcing, then time the tokens."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median, quantiles
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import Unsupported
from crosspath.base.notices import notice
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
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.decoding import Decoder, StepDecoder
from crosspath.paths.transforms.precision import apply_transforms
from crosspath.paths.transforms.submodules import joinable_layers
from crosspath.records.case import JOINED, ModelTransforms
from crosspath.records.checks import OutputCheck
from crosspath.records.measurements import Compilation, Correctness
from crosspath.records.row import PassResult, StatusInfo, status_of
from crosspath.verify.check_call import result_of_checks, result_of_raising
from crosspath.verify.judge import Expected, judge, overall
from crosspath.worker.context import WorkerContext
from crosspath.worker.measure import verified
from crosspath.worker.runner import LoadedModel, Runner

_STREAMS = 5
_REPEATS_A_LENGTH = 3
# Until a CUDA graph has been recorded.
_CALLS_TO_SETTLE = 3


class DecodeRunner(Runner):
    """Its unit of timing is one whole text."""

    def __init__(self, model: LoadedModel) -> None:
        workload, path = model.workload, model.case.path
        self.prompt: Tensor = workload.inputs.args[0]
        if JOINED in (*path.stands_for, *path.changes):  # before a CUDA graph holds the old weights
            _join_layers(model)
        start, encode = time.perf_counter(), None if path.only_generates else _encoder(model)
        self.memory = encode() if encode else ()
        encoder_s = time.perf_counter() - start
        workload.inputs = Inputs((self.prompt, *self.memory))
        if path.uses_torch_export:  # a path with one graph needs a dynamic length of prompt
            workload.calls = [workload.inputs, continuing(self.prompt, *self.memory)]
            model.target = replace(model.target, dynamic_dims=path.one_graph)
        super().__init__(model)
        self.prepare_s += encoder_s
        compiled = self.compiled
        self.decoder = compiled if isinstance(compiled, Decoder) else StepDecoder(compiled, encode)
        # For each text whose tokens were waited for, each token's milliseconds.
        self.streams: list[list[float]] = []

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
        if streaming:
            self.streams.append(times)
        return [sum(times)]


def _join_layers(model: LoadedModel) -> None:
    workload, target = model.workload, model.target
    step: Any = workload.module
    workload.inputs = Inputs((workload.inputs.args[0], *step.memory()))
    groups = joinable_layers(workload, target)
    if not groups and JOINED in model.case.path.changes:
        raise Unsupported("no two of its nn.Linear layers read one tensor, so none can be joined")
    apply_transforms(workload.module, ModelTransforms(joined=groups), target.device, target.dtype)


def _encoder(model: LoadedModel) -> Callable[[], Sequence[Tensor]] | None:
    step: Any = model.workload.module
    if not (found := step.encoder()):
        return None
    module, source = found
    transforms = replace(model.target.transforms, filled=False, matvec=False)
    target = replace(model.target, transforms=transforms)
    compiled = model.path.prepare(Workload(module, Inputs(source)), target)
    encode = partial(compiled.as_module().forward, *source)
    for _ in range(_CALLS_TO_SETTLE if model.target.on_gpu else 1):
        encode()
    if not compiled.facts().took_effect:
        raise Unsupported("it did not take effect on the encoder")
    return encode


def generate(
    context: WorkerContext, request: Generate
) -> PassResult[Correctness, Compilation, Generation]:
    runner = context.hold(DecodeRunner(LoadedModel(context, request.artifacts)))
    decoder, start = runner.decoder, time.perf_counter()
    by_steps = isinstance(decoder, StepDecoder)
    # By the second token, both prefill and decode have compiled.
    decoder.start(runner.prompt)
    decoder.write(2 if by_steps else runner.new_tokens)
    seconds = runner.prepare_s + time.perf_counter() - start
    # One compile is the prefill's, unless one graph serves both.
    prefill_compiles = 1 if runner.compiled.compiles() > 1 else 0

    reference = _reference(runner)
    runner.target.enter("run")
    decoder.start(runner.prompt)
    steps = zip(decoder.teacher_forced_logits(reference.tokens), reference.calls, strict=True)
    checks = [_check(runner, *pair, number) for number, pair in enumerate(steps, 1)]
    decoder.start(runner.prompt)
    decoder.write(runner.new_tokens)
    tokens = decoder.written()

    texts = [runner.model.loader.prompts.text_of(row) for row in tokens.tolist()]
    generation = Generation(
        text=texts[0],
        texts=texts,
        tokens=tokens.tolist(),
        departure=_divergence(tokens, reference, checks),
        decode_compiles=runner.compiled.compiles() - prefill_compiles if by_steps else None,
    )
    found = verified(runner, checks, seconds, _status(checks, generation.departure))
    notices = [each for each in found.notices if each.code != "recompiled"]
    if runner.memory and runner.compiled.compiles():
        notices.append(notice("encoder"))
    return PassResult(
        *found.records, generation, status=found.status, notices=notices, missing=found.missing
    )


def _status(checks: list[OutputCheck], divergence: Divergence | None) -> StatusInfo:
    status, reason = overall(checks, False)
    if status != "ok":
        first = next(check for check in checks if check.status == status)
        return status_of(status, f"at token {first.call}, {reason}")
    if divergence and not divergence.near_tie:
        why = f"its logits are right, but token {divergence.token} is not their largest"
        return status_of("wrong", why)
    return status_of("ok", reason)


def time_tokens(runner: DecodeRunner, request: TimeTokens) -> PassResult[TokenLatency]:
    streams = (
        runner.streams[-_STREAMS:]
        if runner.streams
        else [runner.time_text(runner.prompt, True) for _ in range(_STREAMS)]
    )
    found = TokenLatency(prompt_tokens=runner.model.loader.prompts.prompt_tokens)
    found.first_token_ms = median(stream[0] for stream in streams)
    steps = [ms for stream in streams for ms in stream[1:]]
    found.token_ms = median(steps)
    found.token_p99_ms = quantiles(steps, n=100, method="inclusive")[-1]
    quarter = max(1, runner.new_tokens // 4)
    early, late = (
        median(ms for s in streams for ms in s[part])
        for part in (slice(1, 1 + quarter), slice(-quarter, None))
    )
    found.token_growth = late / early
    caches = [
        module.keys for module in runner.workload.module.modules() if isinstance(module, KVCache)
    ]
    found.layer_cache_bytes = caches[0].nbytes
    step: Any = runner.workload.module
    missing = {"bytes_a_token": "a step reads only a part of the model"} if step.encoder() else {}
    if not missing:
        found.bytes_a_token = _weights_read(step) + 2 * sum(keys.nbytes for keys in caches)
    # What is inspected next is one decode step.
    runner.bound[None] = runner.compiled.bind(continuing(runner.prompt, *runner.memory))
    return PassResult(found, missing=missing)


def try_lengths(runner: DecodeRunner, request: TryLengths) -> list[PromptLength]:
    return [_at_length(runner, *pair) for pair in _reference(runner).at_lengths.items()]


def _reference(runner: DecodeRunner) -> TextReference:
    reference = runner.model.reference()
    assert isinstance(reference, TextReference)
    return reference


def _check(runner: DecodeRunner, logits: Tensor, expected: Expected, number: int) -> OutputCheck:
    like = expected.eager[LOGITS]
    # The library's `generate` hands its logits out in float32.
    own = (
        logits.to(like.dtype)
        if runner.decoder is runner.compiled and isinstance(like, Tensor)
        else logits
    )
    (check,) = judge({LOGITS: own}, expected, runner.tolerance, number)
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


def _at_length(runner: DecodeRunner, length: int, expected: Expected) -> PromptLength:
    prompt = left_padded(runner.model.loader.prompts.random(length)).to(runner.target.device)
    compiles = runner.compiled.compiles()
    try:
        start = time.perf_counter()
        runner.time_text(prompt, streaming=False)
        first_text = time.perf_counter() - start
        compiled = runner.compiled.compiles() > compiles
        total_ms = median(sum(runner.time_text(prompt, False)) for _ in range(_REPEATS_A_LENGTH))
        first_ms = median(runner.time_text(prompt, True)[0] for _ in range(_REPEATS_A_LENGTH))
        runner.decoder.start(prompt)
        forced = prompt.new_zeros(len(prompt), runner.new_tokens)
        check = _check(runner, next(runner.decoder.teacher_forced_logits(forced)), expected, 1)
    except Exception as error:
        return PromptLength(prompt_tokens=length, **vars(result_of_raising(error, expected)))
    found = PromptLength(prompt_tokens=length, **vars(result_of_checks([check])))
    found.stall_s = max(0.0, first_text - total_ms / 1000) if compiled else 0.0
    found.first_token_ms, found.total_ms = first_ms, total_ms
    found.tokens_per_s = 1000 * len(prompt) * runner.new_tokens / total_ms
    return found
