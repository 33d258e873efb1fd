"""Attention and convolutions in the forms for which Inductor has a Triton template."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from crosspath.capture.internals.inductor_hooks import decomposing

_BLOCK = 128
_SMALLEST_HEAD = 16
_FUSED = F.scaled_dot_product_attention

_CONVOLUTION = torch.ops.aten.convolution.default
Ints = Sequence[int]


@contextlib.contextmanager
def triton_attention() -> Iterator[None]:
    """Swaps the op under every name that a loaded module has for it.

    A torch function mode would be tidier, but under one Dynamo breaks the graph on other ops.
    """
    spaces = [
        vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType)
    ]
    names = [
        (space, name)
        for space in spaces
        if space is not globals() and not str(space.get("__name__")).startswith("torch._")
        for name, value in list(space.items())
        if value is _FUSED
    ]
    for space, name in names:
        space[name] = attend
    try:
        yield
    finally:
        for space, name in names:
            space[name] = _FUSED


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = query, key, value
    settings = attn_mask, dropout_p, is_causal
    if not torch.compiler.is_dynamo_compiling():
        return _FUSED(*operands, *settings, scale=scale, enable_gqa=enable_gqa)
    if dropout_p or query.ndim != 4 or min(query.shape[-1], value.shape[-1]) < _SMALLEST_HEAD:
        # Beyond flex_attention. As plain ops, its two matmuls come from Triton templates.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return _FUSED(*operands, *settings, scale=scale, enable_gqa=enable_gqa)
    queries, keys = query.shape[2], key.shape[2]
    mask = None if attn_mask is None else _in_memory(attn_mask).expand(*query.shape[:3], keys)

    def masked(score: Tensor, *place: Tensor) -> Tensor:
        assert mask is not None
        return (
            score.where(mask[place], -torch.inf)
            if mask.dtype == torch.bool
            else score + mask[place]
        )

    result = flex_attention(
        *operands,
        score_mod=None if mask is None else lambda score, b, h, q, k: masked(score, b, h, q, k),
        block_mask=_causal_blocks(queries, keys, query.device) if is_causal else None,
        scale=scale,
        enable_gqa=enable_gqa or key.shape[1] != query.shape[1],
        # Under 128 queries torch would take its kernel for decoding, which in 2.11 gets
        # transformers' Llama wrong.
        kernel_options={"BACKEND": "TRITON"},
    )
    assert isinstance(result, Tensor)
    return result


def _in_memory(mask: Tensor) -> Tensor:
    """Inductor would inline a computed mask into the attention kernel, and fail to compile that."""
    whole = mask.clone(memory_format=torch.contiguous_format)
    return whole.as_strided(whole.shape, whole.stride())


def _causal_blocks(queries: int, keys: int, device: torch.device) -> BlockMask:
    """By arithmetic, since `create_block_mask` would test every pair on every call."""
    rows, columns = (-(-length // _BLOCK) for length in (queries, keys))
    row = torch.arange(rows, device=device, dtype=torch.int32)[None, None]
    column = torch.arange(columns, device=device, dtype=torch.int32)
    # A row of blocks sees those before the diagonal whole, and the one on it in part.
    return BlockMask.from_kv_blocks(
        (row < columns).int(),
        (row[..., None] + column) % columns,
        row.clamp(max=columns),
        column.repeat(1, 1, rows, 1),
        _BLOCK,
        lambda batch, head, query, key: query >= key,
        (queries, keys),
    )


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
