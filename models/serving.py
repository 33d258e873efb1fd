"""What the serving blocks share."""

import torch
from torch import Tensor
from torch.nn import functional as F


def grouped_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attention of a few queries on many keys. `visible` is [batch, queries, keys].

    Under a mask, `enable_gqa` can fall back to repeating the keys for each query head. Here the
    heads that share a key head become its rows of queries, so a fused kernel reads each key once.
    """
    batch, heads, queries, head_dim = q.shape
    group = heads // k.shape[1]
    rows = q.reshape(batch, k.shape[1], group * queries, head_dim)
    mask = visible[:, None].expand(-1, group, -1, -1).reshape(batch, 1, group * queries, -1)
    if softcap:  # no fused kernel has it
        scores = softcap * (rows @ k.mT * ((scale or head_dim**-0.5) / softcap)).tanh()
        return (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v).reshape(q.shape)
    return F.scaled_dot_product_attention(rows, k, v, attn_mask=mask, scale=scale).reshape(q.shape)


def uneven_lengths(batch: int, longest: int) -> Tensor:
    """Each sequence is shorter than the one before, down to about half the first."""
    return longest - torch.arange(batch) * longest // (2 * batch)


def room_for(key: str, size: int, maximum: int | None) -> int:
    """What to allocate: `max_KEY` if that is set, and otherwise just enough."""
    if maximum and size > maximum:
        raise ValueError(f"{key}={size} does not fit in max_{key}={maximum}; raise max_{key}")
    return maximum or size


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
