"""Finds the line at which padding first gets into values that reach the result."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from crosspath.base.frames import calling_site, file_and_line
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Inputs

_ROUNDINGS = 200
# An op, by its line, its name and how often those have come before.
Op = tuple[tuple[str, int] | None, str, int]


def line_that_sees_padding(run: Callable[[Inputs], Any], plain: Inputs, padded: Inputs) -> str:
    """As FILE:LINE. Empty if no value differs, but only a shape."""
    results: dict[Op, list[Tensor]] = {}

    def keep(op: Op, given: list[Tensor], made: list[Tensor]) -> None:
        results[op] = [tensor.clone() for tensor in made]

    # By the ID of each tensor that differs. It is held, so that its ID stays its own.
    origins: dict[int, tuple[Tensor, Op]] = {}

    def origins_of(values: list[Tensor]) -> Iterator[Op]:
        return (origins[id(tensor)][1] for tensor in values if id(tensor) in origins)

    def compare(op: Op, given: list[Tensor], made: list[Tensor]) -> None:
        inherited = next(origins_of(given), None)
        for position, tensor in enumerate(made):
            twin = results.get(op, [])[position : position + 1]
            if twin and _starts_with(tensor, twin[0]):
                origins.pop(id(tensor), None)
            elif twin or inherited:
                origins[id(tensor)] = tensor, inherited or op

    with _Listening(keep):
        run(plain)
    with _Listening(compare):
        output = run(padded)
    site = next((site for site, *_ in origins_of(tensors(output)) if site), None)
    return file_and_line(site) if site else ""


def _starts_with(padded: Tensor, plain: Tensor) -> bool:
    corner = padded[tuple(map(slice, plain.shape))] if padded.ndim == plain.ndim else padded
    if (corner.shape, corner.dtype) != (plain.shape, plain.dtype):
        return False
    if not plain.is_floating_point() or not plain.numel():
        return corner.equal(plain)
    scale = float(plain.nan_to_num(0, 0, 0).abs().median())
    near = min(_ROUNDINGS * torch.finfo(plain.dtype).eps, 0.05)
    return corner.allclose(plain, near, near * scale, equal_nan=True)


class _Listening(TorchFunctionMode):
    def __init__(self, hear: Callable[[Op, list[Tensor], list[Tensor]], None]) -> None:
        self._hear, self._seen = hear, Counter[object]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := tensors(result):
            key = calling_site(), getattr(func, "__name__", "")
            self._seen[key] += 1
            self._hear((*key, self._seen[key]), tensors((args, kwargs)), made)
        return result
