"""Runs calls through export, our lowering and XLA, many to a graph, and judges each one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from opinfo_samples import Case
from torch import Tensor, nn

from crosspath.base.errors import first_line
from crosspath.models.workload.workload import Outcome, to_outcome
from crosspath.paths.contract import Unsupported
from crosspath.paths.xla.arrays import to_jax, to_torch
from crosspath.paths.xla.lowering import Lowering
from crosspath.verify.judge import Expected, Tolerance, judge, overall, overflows

_CALLS_TO_A_GRAPH = 48
# The position of `dim` among the arguments.
_ORDERING = {"sort": 1, "argsort": 1, "topk": 2}
_ALL_BUT_ZERO = 1e-3
_UNINITIALISED = ("empty", "new_empty")


@dataclass(frozen=True)
class Verdict:
    case: Case
    # The judge's "ok", "wrong" or "unverified"; "form" where only shape and dtype can be checked;
    # "unsupported"; "raised"; "export" where torch fails before our rules run; or "invalid" where
    # eager itself rejects the call.
    status: str
    reason: str | None = None


class _ExportFailed(Exception):
    pass


class _Calls(nn.Module):
    def __init__(self, cases: list[Case]) -> None:
        super().__init__()
        self._cases = cases
        self.counts: list[int] = []

    def forward(self, *flat: Tensor) -> list[Any]:
        remaining = iter(flat)
        results = [_results(case, remaining) for case in self._cases]
        self.counts[:] = map(len, results)
        return [leaf for result in results for leaf in result]


def try_cases(cases: list[Case], gradients: bool) -> Iterator[Verdict]:
    ready = []
    for case in cases:
        try:
            expected = _expected(case, gradients)
        except Exception as error:
            yield Verdict(case, "invalid", first_line(error))
        else:
            if expected.eager or not gradients:
                ready.append((case, expected))
    for start in range(0, len(ready), _CALLS_TO_A_GRAPH):
        yield from _try_together(ready[start : start + _CALLS_TO_A_GRAPH], gradients)
        jax.clear_caches()


def _try_together(batch: list[tuple[Case, Expected]], gradients: bool) -> Iterator[Verdict]:
    try:
        outcomes = _through_xla([case for case, _ in batch], gradients)
    except Exception as error:
        if len(batch) == 1:
            status = {Unsupported: "unsupported", _ExportFailed: "export"}.get(
                type(error), "raised"
            )
            yield Verdict(batch[0][0], status, first_line(error))
            return
        size = -(-len(batch) // 7)
        for start in range(0, len(batch), size):
            yield from _try_together(batch[start : start + size], gradients)
        return
    for (case, expected), got in zip(batch, outcomes, strict=True):
        if gradients:  # torch has no gradient for an unused input, where JAX has zeros
            got = {name: got[name] for name in expected.eager}
        yield _verdict(case, got, expected)


def _verdict(case: Case, got: Outcome, expected: Expected) -> Verdict:
    if expected.random:
        got, blank = (
            {name: torch.zeros_like(value) for name, value in outcome.items()}
            for outcome in (got, expected.eager)
        )
        status, reason = overall(judge(got, Expected(blank, blank), Tolerance("float32"), 1))
        return Verdict(case, "form" if status == "ok" else status, reason)
    checks = judge(got, expected, Tolerance("float32"), 1)
    return Verdict(case, *overall(checks)) if checks else Verdict(case, "ok")


def _results(case: Case, tensors: Iterator[Tensor]) -> list[Tensor]:
    own = [next(tensors) for _ in case.tensors()]
    results = [_as_tensor(leaf) for leaf in case.call(iter(own)) if leaf is not None]
    name = case.subject.removeprefix("aten.").removesuffix(".default")
    if name in _ORDERING and own[0].ndim and not case.kwargs.get("stable"):
        # The order of equal values is unspecified, so indices are judged by what they point at,
        # and by being distinct.
        dim = (*case.args[_ORDERING[name] :], case.kwargs.get("dim", -1))[0]
        *values, indices = results
        repeated = indices.sort(dim).values.diff(dim=dim) == 0
        return [*values, own[0].gather(dim, indices), repeated]
    if name == "_embedding_bag":
        return results[:1]  # the others are scratch for its backward kernel, and vary by device
    return results


def _as_tensor(leaf: Any) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else torch.scalar_tensor(leaf, dtype=torch.float64)


def _expected(case: Case, gradients: bool) -> Expected:
    run = _eager_gradients if gradients else _eager
    before = torch.get_rng_state()
    eager = run(case, case.tensors())
    is_random = not (case.summarised or before.equal(torch.get_rng_state()))
    if is_random or case.subject.removeprefix("aten.").startswith(_UNINITIALISED):
        return Expected({}, {}) if gradients else Expected(eager, eager, set(eager))
    try:
        truth = run(case, [t.double() if t.dtype == torch.float32 else t for t in case.tensors()])
    except (RuntimeError, TypeError):
        truth = eager
    if overflows(Expected(eager, truth)):
        truth = eager
    # A gradient that is zero but for rounding has no size of its own to take an error against.
    is_backward = case.subject.endswith("_backward.default")
    floats = (pair for pair in truth.items() if is_backward and pair[1].numel())
    scales = {name: 1.0 for name, value in floats if value.abs().max() < _ALL_BUT_ZERO}
    return Expected(eager, truth, scales=scales)


def _eager(case: Case, tensors: list[Tensor]) -> Outcome:
    return _named(_results(case, iter(tensors)))


def _eager_gradients(case: Case, tensors: list[Tensor]) -> Outcome:
    given = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    wanted = [t for t in given if t.requires_grad]
    with torch.enable_grad():
        first = _results(case, iter(given))[0]
        if not (first.requires_grad and first.is_floating_point()):
            return {}
        found = torch.autograd.grad(first, wanted, _upstream(first), allow_unused=True)
    return {name: value for name, value in _named(found).items() if value is not None}


def _upstream(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)


def _named(results: Any) -> Outcome:
    return to_outcome([(f"result {number}", leaf) for number, leaf in enumerate(results)])


def _through_xla(cases: list[Case], gradients: bool) -> list[Outcome]:
    module, flat = _Calls(cases), [tensor for case in cases for tensor in case.tensors()]
    counts = module.counts
    try:
        program = torch.export.export(module, tuple(flat), strict=False)
        lowering = Lowering(program, on_gpu=False)
    except Unsupported:
        raise
    except Exception as error:
        raise _ExportFailed(first_line(error)) from error
    cpu = jax.devices("cpu")[0]
    weights, inputs = ([to_jax(t, cpu) for t in held] for held in (lowering.weights, flat))
    if not gradients:
        results = jax.jit(lowering.__call__)(weights, inputs, jax.random.key(0))
    else:
        results = _pulled_back(lowering, weights, inputs, counts)
        counts = [sum(t.is_floating_point() for t in case.tensors()) for case in cases]
    remaining = map(to_torch, results)
    return [_named([next(remaining) for _ in range(count)]) for count in counts]


def _pulled_back(lowering: Lowering, weights: Any, inputs: Any, counts: list[int]) -> Any:
    """The gradient of each call's first result, for each input that is a float."""
    floats = {i: x for i, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.floating)}

    def firsts(floats: dict[int, jax.Array]) -> list[jax.Array]:
        results = lowering(weights, [floats.get(i, x) for i, x in enumerate(inputs)], None)
        return [results[sum(counts[:number])] for number in range(len(counts))]

    def pull_back(floats: dict[int, jax.Array]) -> Any:
        results, backward = jax.vjp(firsts, floats)
        upstream = [_upstream(torch.empty(r.shape)).numpy().astype(r.dtype) for r in results]
        return list(backward(upstream)[0].values())

    return jax.jit(pull_back)(floats)
