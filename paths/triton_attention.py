"""Turns scaled-dot-product attention into `flex_attention` while Dynamo traces a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.overrides import TorchFunctionMode

_BLOCK = 128
_SMALLEST_HEAD = 16


class TritonAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and torch.compiler.is_compiling():
            return attend(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def with_triton_attention(model: Callable[..., Any]) -> Callable[..., Any]:
    """To be compiled. Entered outside the graph, the mode would slow every launch."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with TritonAttention():
            return model(*args, **kwargs)

    return call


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
    if dropout_p or query.ndim != 4 or min(query.shape[-1], value.shape[-1]) < _SMALLEST_HEAD:
        # Beyond flex_attention. As plain ops, its two products come from Triton templates.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
    queries, keys = query.shape[2], key.shape[2]
    mask = None if attn_mask is None else attn_mask.expand(*query.shape[:3], keys)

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
    )
    assert isinstance(result, Tensor)
    return result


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
