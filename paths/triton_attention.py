"""Turns scaled-dot-product attention into `flex_attention` while Dynamo traces a model."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

_BLOCK = 128
_SMALLEST_HEAD = 16
_FUSED = F.scaled_dot_product_attention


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
