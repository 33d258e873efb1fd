"""Finds the results that hang on a decision which rounding could make either way.

A decision is an op from floats to a whole number or a truth value: a comparison, an argmax, the
order of a sort. Only what such an op sees is nudged, so whatever changes was flipped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from crosspath.base.frames import calling_site, file_and_line
from crosspath.models.workload.tree import tensors
from crosspath.verify.judge import MASK_FILL

_ORDERING = {
    "sort",
    "argsort",
    "topk",
    "kthvalue",
    "median",
    "argmax",
    "argmin",
    "max",
    "min",
    "cummax",
    "cummin",
}
_STEPS = {"floor", "ceil", "round", "trunc", "fix", "sign", "sgn", "floor_divide", "floordiv"}
_THRESHOLDS = {
    "gt",
    "ge",
    "lt",
    "le",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "searchsorted",
    "bucketize",
    "long",
    "int",
    "to",
    "type",
}
_WRITES = {"scatter", "index_copy", "index_put", "setitem"}


def _name(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_")


class Perturbation(TorchFunctionMode):
    """`size` is relative to each operand's RMS. Two runs that differ in its sign flip every tie."""

    def __init__(self, size: float, seed: int) -> None:
        self._size, self._noise = size, torch.Generator().manual_seed(seed)
        self.decided = False
        # The model's lines at which a decision came out the other way, as FILE:LINE.
        self.flipped_at: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        is_decision = name in _ORDERING or name in _STEPS or name in _THRESHOLDS
        if not (is_decision and args and isinstance(operand := args[0], Tensor)):
            return func(*args, **kwargs)
        if name in _STEPS:
            in_place = func.__name__ == f"{name}_"
            nudged = self._nudged(operand, name, kwargs)
            plain = func(operand.clone(), *args[1:], **kwargs)
            flipped = func(operand.copy_(nudged) if in_place else nudged, *args[1:], **kwargs)
            return self._compared(plain, flipped)
        result = func(*args, **kwargs)
        if (
            all(tensor.is_floating_point() for tensor in tensors(result))
            or func.__name__ == f"{name}_"
        ):
            return result
        if name in ("max", "min") and not operand.is_floating_point():
            return result
        flipped = func(self._nudged(operand, name, kwargs), *args[1:], **kwargs)
        if isinstance(result, Tensor):
            return self._compared(result, flipped)
        # A sort's values do not jump.
        return type(result)((result[0], self._compared(result[1], flipped[1])))

    def _compared(self, plain: Tensor, flipped: Tensor) -> Tensor:
        if not plain.equal(flipped) and (site := calling_site()):
            self.flipped_at.append(file_and_line(site))
        return flipped

    def _nudged(self, operand: Tensor, name: str, kwargs: Any) -> Tensor:
        if not operand.is_floating_point():
            # Equal keys may come in any order, unless the sort is stable.
            if name not in ("sort", "argsort", "topk") or kwargs.get("stable"):
                return operand
            self.decided = True
            return operand + self._draw(operand).tanh() * (0.4 if self._size > 0 else -0.4)
        # Whole numbers in a float are counts and masks, which no rounding has touched.
        inexact = operand.isfinite() & ((operand != operand.round()) | (name in _ORDERING))
        if not inexact.any():
            return operand
        self.decided = True
        ordinary = operand.detach()[inexact & (operand > MASK_FILL)]
        scale = float(ordinary.square().mean().sqrt().nan_to_num()) or 1.0
        return operand + self._draw(operand).to(operand.dtype) * inexact * (scale * self._size)

    def _draw(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._noise).to(like.device, torch.float64)


class WatchingWrites(TorchFunctionMode):
    """Raises if an op writes one place twice: PyTorch does not say which value stays."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        places = _places(name, args) if name in _WRITES and not kwargs else None
        if places is not None and places.unique().numel() < places.numel():
            raise ValueError(f"{name} writes one place twice")
        return func(*args, **kwargs)


def _places(name: str, args: Any) -> Tensor | None:
    target, values = args[0], args[-1]
    indexed = any(not t.is_floating_point() and t.dtype != torch.bool for t in tensors(args[1:-1]))
    if not (indexed and isinstance(values, Tensor) and values.numel() > 1):
        return None
    if name == "index_copy":
        return args[2]
    numbers = torch.arange(target.numel(), device=target.device).view(target.shape)
    if name == "scatter":
        return numbers.gather(args[1], args[2])
    return numbers[args[1] if name == "setitem" else tuple(args[1])]
