"""Pads inputs with zeros to a few sizes, for a path that compiles for each shape.

Padding is blamed for a wrong result only if it changes eager's too.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from crosspath.models.workload.tree import map_tensors, tensors
from crosspath.models.workload.workload import Effects
from crosspath.paths.contract import (
    CallFacts,
    Compiled,
    Facts,
    Inputs,
    Outcome,
    Target,
    Unsupported,
    Workload,
    to_outcome,
)
from crosspath.paths.export.dynamic_shapes import require_dynamic_axes


def buckets(sizes: list[int]) -> dict[int, int]:
    """Each size's bucket: a power of two, and no less than a quarter of the largest bucket."""
    rounded = {size: 1 << max(size - 1, 0).bit_length() for size in sizes}
    smallest = max(rounded.values()) // 4
    return {size: max(bucket, smallest) for size, bucket in rounded.items()}


class Padded(Compiled):
    def __init__(self, inner: Compiled, workload: Workload, target: Target) -> None:
        if workload.effects != Effects():
            raise Unsupported("padding would be written into the state that the model keeps")
        if workload.train:
            raise Unsupported("padding would be summed into the gradients")
        self._inner, self._workload, self._target = inner, workload, target
        calls = [call.tensors() for call in workload.calls]
        self._buckets = [
            {axis: buckets([call[position].shape[axis] for call in calls]) for axis in axes}
            for position, axes in enumerate(require_dynamic_axes(workload))
        ]

    def bind(self, inputs: Inputs) -> Any:
        self._padding: str | None = None
        names, plans = iter(self._workload.input_names(inputs)), iter(self._buckets)
        self._unpadded = inputs
        self._padded = map_tensors(inputs, lambda t: self._pad(t, next(names), next(plans)))
        return self._inner.bind(self._padded)

    def call(self, bound: Any) -> Any:
        return self._inner.call(bound)

    def read(self, raw: Any) -> Outcome:
        # Eager is asked for the shapes to trim to, and whether padding changes its own result.
        plain = self._in_eager(self._unpadded)
        if self._padding and self._is_same_when_padded(plain):
            self._padding = None
        return _trimmed(self._inner.read(raw), plain)

    def _in_eager(self, inputs: Inputs) -> Outcome:
        with self._target.mixed_precision():
            output = self._workload.module(*inputs.args, **inputs.kwargs)
        return to_outcome(self._workload.observe(output, inputs))

    def _is_same_when_padded(self, plain: Outcome) -> bool:
        try:
            padded = _trimmed(self._in_eager(self._padded), plain)
            torch.testing.assert_close(tensors(padded), tensors(plain), equal_nan=True)
        except Exception:
            return False
        return True

    def reset(self) -> None:
        self._inner.reset()

    def compiles(self) -> int:
        return self._inner.compiles()

    def facts(self) -> Facts:
        facts = self._inner.facts()
        facts.notes.append("inputs are padded and outputs trimmed off the clock")
        return facts

    def latest_call(self) -> CallFacts:
        return replace(self._inner.latest_call(), padding=self._padding)

    def _pad(self, tensor: Tensor, name: str, artifacts: dict[int, dict[int, int]]) -> Tensor:
        shape = [
            artifacts[axis][size] if axis in artifacts else size
            for axis, size in enumerate(tensor.shape)
        ]
        if shape == list(tensor.shape):
            return tensor
        self._padding = self._padding or f"{name} to {shape}"
        padded = tensor.new_zeros(shape)
        padded[_corner(tensor)] = tensor
        return padded


def _trimmed(padded: Outcome, like: Outcome) -> Outcome:
    trimmed = dict(padded)
    for name, plain in like.items():
        value = padded.get(name)
        if isinstance(plain, Tensor) and isinstance(value, Tensor) and plain.ndim == value.ndim:
            trimmed[name] = value[_corner(plain)]
    return trimmed


def _corner(tensor: Tensor) -> tuple[slice, ...]:
    return tuple(slice(size) for size in tensor.shape)
