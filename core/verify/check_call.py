"""Sends a call and judges it. Every command's verdict on a call comes from here."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from crosspath.base.errors import Unsupported, describe, reason_for
from crosspath.models.workload.workload import Inputs, Outcome, Workload, to_outcome
from crosspath.paths.contract import CallFacts, Compiled, Target
from crosspath.paths.transforms.precision import with_state_upcast
from crosspath.records.checks import CallResult, OutputCheck
from crosspath.verify.devices import still_works
from crosspath.verify.judge import (
    Expected,
    Tolerance,
    judge,
    judge_memory,
    only_like_rounding,
    overall,
    overflows,
    worst_error,
)
from crosspath.verify.reference import Reference
from crosspath.verify.side_effects import same_values


@dataclass
class CompiledWorkload:
    """What a call is sent to."""

    workload: Workload
    target: Target
    compiled: Compiled
    tolerance: Tolerance
    uses_torch_export: bool

    def read(self, raw: Any, expected: Expected) -> Outcome:
        """What a call left, in the form in which eager's is."""
        outcome = self.compiled.read(raw)
        if self.target.transforms.precision:
            return with_state_upcast(outcome, expected.eager)
        return outcome


def refuse_what_cannot_be_exported(workload: Workload, inputs: Inputs) -> None:
    if why := workload.effects.reshapes or workload.overlap(inputs):
        raise Unsupported(f"{why}, which an exported graph cannot express")


@dataclass
class CheckedCall:
    result: CallResult = field(default_factory=CallResult)
    checks: list[OutputCheck] = field(default_factory=list)
    outcome: Outcome = field(default_factory=dict)
    # For each output that lies in an input or in the module's data, which one.
    shared_memory: dict[str, str] = field(default_factory=dict)
    facts: CallFacts = field(default_factory=CallFacts)
    # What the path made of the inputs, and how long the caller waited for the result.
    bound: Any = None
    seconds: float = 0.0
    exception: Exception | None = None


def check_call(
    subject: CompiledWorkload,
    inputs: Inputs,
    expected: Expected | Callable[[Outcome], Expected],
    *,
    number: int = 1,
    bound: Any = None,
    is_made_up: bool = False,
    during: AbstractContextManager[Any] | None = None,
) -> CheckedCall:
    """The path gets a copy of `inputs`, unless `bound` has the one from an earlier call.

    `expected` may be worked out from the path's outcome. `during` is entered for the call, and may
    give further values to judge. Raises only if the call left the device unusable.
    """
    compiled, call = subject.compiled, CheckedCall()
    try:
        if subject.uses_torch_export:
            refuse_what_cannot_be_exported(subject.workload, inputs)
        given = inputs.fresh() if bound is None else inputs
        start = time.perf_counter()
        call.bound = compiled.bind(given) if bound is None else bound
        with during or nullcontext() as further:
            raw = compiled.call(call.bound)
        call.seconds = time.perf_counter() - start
        call.outcome = compiled.read(raw) if callable(expected) else subject.read(raw, expected)
        call.outcome |= to_outcome(list((further or {}).items()))
        call.shared_memory = compiled.shared_memory(raw)
    except Exception as error:
        if not still_works(subject.target.device):
            raise
        call.exception = _explained(subject, error)
    if callable(expected):
        expected = expected(call.outcome)
    if call.exception:
        call.result = result_of_raising(call.exception, expected)
        return call
    call.facts = compiled.latest_call()
    checks = judge(call.outcome, expected, subject.tolerance, number)
    call.checks = [check for check in checks if check.name not in compiled.unjudged]
    overwritten = _overwritten(subject, inputs, given) if call.shared_memory else set()
    call.checks += judge_memory(call.shared_memory, expected, number, overwritten)
    call.result = result_of_checks(call.checks)
    if call.result.status == "wrong" and is_made_up and overflows(expected):
        reason = "eager itself overflows, where the reference is finite"
        call.result = CallResult(status="unverified", reason=reason)
    elif call.result.status == "wrong":
        call.result = _with_circumstances(call.result, call.facts, subject.workload.overlap(inputs))
    return call


def check_calls(subject: CompiledWorkload, reference: Reference) -> Iterator[CheckedCall]:
    """The model's own calls, in order."""
    for number, inputs in enumerate(subject.workload.calls, 1):
        yield check_call(subject, inputs, reference.expected(number))


def check_replays(subject: CompiledWorkload, reference: Reference) -> Iterator[CheckedCall]:
    """The same again on a GPU, where a CUDA graph is replayed only from a shape's second call."""
    if subject.target.on_gpu:
        subject.compiled.reset()
        yield from check_calls(subject, reference)


def result_of_checks(checks: list[OutputCheck]) -> CallResult:
    status, reason = overall(checks)
    error, like_rounding = worst_error(checks), only_like_rounding(checks)
    return CallResult(status=status, reason=reason, error=error, like_rounding=like_rounding)


def result_of_raising(error: Exception, expected: Expected) -> CallResult:
    if expected.raises:
        return CallResult(status="ok", reason="it raises, as eager does", raised=True)
    if isinstance(error, Unsupported):
        return CallResult(status="unsupported", reason=reason_for(error))
    return CallResult(status="failed", reason=reason_for(error))


def _overwritten(subject: CompiledWorkload, before: Inputs, after: Inputs) -> set[str]:
    was = dict(subject.workload.named_inputs(before))
    return {
        f"input {name}"
        for name, now in subject.workload.named_inputs(after)
        if isinstance(now, Tensor) and name in was and not same_values(now, was[name])
    }


def _explained(subject: CompiledWorkload, error: Exception) -> Exception:
    reshapes = subject.workload.effects.reshapes
    if not reshapes or isinstance(error, Unsupported):
        return error
    unsupported = Unsupported(f"{reshapes}, and compiling raised {describe(error)}")
    unsupported.__cause__ = error
    return unsupported


def _with_circumstances(wrong: CallResult, facts: CallFacts, overlap: str | None) -> CallResult:
    """What else is known of a call that is wrong. Only padding was tested as its cause."""
    if facts.padding:
        reason = f"padding {facts.padding} changes the result"
        return CallResult(status="unsupported", reason=reason, error=wrong.error)
    baked = facts.baked and f"export baked in {facts.baked}: the graph has no input for it"
    if known := list(filter(None, [baked, overlap])):
        return replace(wrong, reason="; ".join([str(wrong.reason), *known]), like_rounding=False)
    return wrong
