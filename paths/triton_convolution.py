"""Dilated and transposed convolutions as plain ones, for which Inductor has a Triton template."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from crosspath.capture.internals.inductor_hooks import decomposing

_CONVOLUTION = torch.ops.aten.convolution.default
Ints = Sequence[int]


def plain_convolutions() -> AbstractContextManager[None]:
    return decomposing(_CONVOLUTION, _if_it_has_no_template)


def _if_it_has_no_template(x: Tensor, *rest: Any) -> Any:
    *_, dilation, transposed, _, _ = rest
    lacks = transposed or x.ndim == 3 or any(step != 1 for step in dilation)
    return plain_convolution(x, *rest) if lacks else NotImplemented


def plain_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    """The zeros that it puts between values are multiplied too, so it does more work."""
    rank = x.ndim - 2
    stride, padding, dilation, output_padding = (
        [*values] * (rank // len(values)) for values in (stride, padding, dilation, output_padding)
    )
    weight, ones, zeros = _spread(weight, dilation), [1] * rank, [0] * rank
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        weight = weight.flip(list(range(2, x.ndim)))
        edges: list[int] = []
        for axis in range(rank):
            reach = weight.shape[2 + axis] - 1 - padding[axis]
            edges[:0] = reach, reach + output_padding[axis]
        x, stride, padding = F.pad(_spread(x, stride), edges), ones, zeros
    if rank > 1:
        return _CONVOLUTION(x, weight, bias, stride, padding, ones, False, zeros, groups)
    settings: Any = [1, *stride], [0, *padding], [1, 1], False, [0, 0], groups
    return _CONVOLUTION(x[:, :, None], weight[:, :, None], bias, *settings)[:, :, 0]


def _spread(x: Tensor, steps: Ints) -> Tensor:
    for axis, step in enumerate(steps, 2):
        if step > 1:
            gaps = [0, 0] * (x.ndim - axis - 1) + [0, step - 1]
            x = F.pad(x.unsqueeze(axis + 1), gaps).flatten(axis, axis + 1)
            x = x.narrow(axis, 0, x.shape[axis] - step + 1)
    return x
