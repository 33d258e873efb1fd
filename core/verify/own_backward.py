"""Checks a backward pass against its own forward pass, for kernels that draw their own numbers.

With one seed the forward pass is a function of the weights, and its slope along a gradient has to
be what that gradient says. Eager takes the same test, since a rounding, a kink or a stopped
gradient can fail it too.
"""

import functools

import torch
from torch import Tensor

from crosspath.base.errors import NotMeasured
from crosspath.models.workload import training
from crosspath.models.workload.loader import seed_everything
from crosspath.models.workload.module_state import Checkpoint
from crosspath.models.workload.tree import leaves
from crosspath.models.workload.workload import Outcome
from crosspath.paths.contract import Compiled
from crosspath.paths.eager import Eager
from crosspath.records.checks import OutputCheck
from crosspath.verify.check_call import CompiledWorkload
from crosspath.verify.stepping import trained_weights

_MOST_WEIGHTS = 6
# Of a move, against the weight's own size.
_SIZES = (1e-2, 1e-3, 1e-1)
_SMALLEST_RMS = 0.01
_SEEDS = (1, 2, 3)
_AGREES, _DISAGREES = 0.01, 0.03


def check_own_backward(subject: CompiledWorkload) -> list[OutputCheck]:
    """One for each weight on which the test could tell."""
    weights = trained_weights(subject.workload.module)
    if not (weights and subject.compiled.uses_the_modules_data):
        raise NotMeasured("it has no weights that can be moved between calls")
    subject.compiled.reset()
    slopes = _Slopes(subject, weights)
    names = [name for name, weight in weights.items() if weight.ndim > 1] or list(weights)
    every = -(-len(names) // _MOST_WEIGHTS)
    if not (checks := list(filter(None, map(slopes.check, names[::every])))):
        raise NotMeasured("eager's own gradients are not the slopes of its output")
    return checks


class _Slopes:
    def __init__(self, subject: CompiledWorkload, weights: dict[str, Tensor]) -> None:
        workload = self._workload = subject.workload
        self._weights, self._path = weights, subject.compiled
        self._eager = Eager(workload, subject.target, workload.module)
        changing = [*workload.effects.state, *workload.effects.python_state]
        self._start = Checkpoint(workload.module, changing)
        self._unmoved = functools.cache(self._call)
        self._ends = self._find_ends()
        first, again = (self._loss(self._call(self._path, 0)) for _ in range(2))
        if not abs(first - again) <= 1e-6 * abs(first):
            raise NotMeasured("it gives another output for the same seed")

    def check(self, name: str) -> OutputCheck | None:
        gradient = training.GRADIENT + name
        if any(
            abs(self._ratio(self._path, name, size, _SEEDS[0]) - 1) <= _AGREES for size in _SIZES
        ):
            return OutputCheck(gradient, 1, "ok")
        for size in _SIZES:
            if all(abs(self._ratio(self._eager, name, size, s) - 1) <= _AGREES for s in _SEEDS):
                ratios = sorted(self._ratio(self._path, name, size, seed) for seed in _SEEDS)
                if not all(abs(ratio - 1) > _DISAGREES for ratio in ratios):
                    return None
                reason = (
                    "its backward pass disagrees with its own forward pass, whose slope is "
                    f"{ratios[1]:.2f} times what this gradient says; in eager they agree"
                )
                return OutputCheck(gradient, 1, "wrong", reason)
        return None

    def _ratio(self, compiled: Compiled, name: str, size: float, seed: int) -> float:
        weight, gradient = (
            self._weights[name],
            self._unmoved(compiled, seed).get(training.GRADIENT + name),
        )
        if not isinstance(gradient, Tensor) or gradient.shape != weight.shape:
            return float("nan")
        along, was = gradient.to(weight.device, torch.float64), weight.clone()
        length = size * max(float(was.double().norm()), _SMALLEST_RMS * was.numel() ** 0.5)
        measured = predicted = 0.0
        for sign in (1, -1):
            weight.copy_(was + sign * length * along / along.norm().clamp(min=1e-300))
            predicted += sign * float(((weight.double() - was) * along).sum())
            measured += sign * self._loss(self._call(compiled, seed))
            weight.copy_(was)
        return measured / predicted if predicted else float("nan")

    def _call(self, compiled: Compiled, seed: int) -> Outcome:
        seed_everything(seed)
        watched = {} if self._workload.train else self._weights
        with training.watching_gradients(watched, {}) as gradients:
            raw = compiled.call(compiled.bind(self._workload.inputs.fresh()))
        outcome = compiled.read(raw) | gradients
        self._start.restore()
        return outcome

    def _find_ends(self) -> list[str]:
        """What the backward pass starts from. For a step function, the first scalar is tried."""
        output, _ = self._eager.call(self._workload.inputs.fresh())
        self._start.restore()
        if self._workload.train:
            return training.seeded(dict(leaves(output.output, "output")))
        scalars = (n for n, v in leaves(output, "output") if isinstance(v, float) or _is_scalar(v))
        if name := next(scalars, None):
            return [name]
        raise NotMeasured("the step returns no loss")

    def _loss(self, outcome: Outcome) -> float:
        total = 0.0
        for index, end in enumerate(outcome.get(name) for name in self._ends):
            assert isinstance(end, Tensor)
            seed = training.cotangent(index, tuple(end.shape), end.dtype, end.device)
            total += float((end.double() * seed).sum())
        return total


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.ndim
