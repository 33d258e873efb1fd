"""Causal attention on queries, keys and values, as one fused op."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.parts import Built, head_count

PRESETS = {"attention-8b": {"dim": 4096, "heads": 32, "seq": 2048}}


class Attention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def queries_keys_values(dim: int, seq: int, batch: int, heads: int | None) -> tuple[Tensor, ...]:
    heads = head_count(dim, heads)
    return tuple(torch.randn(batch, heads, seq, dim // heads) for _ in range(3))


def build(dim: int = 512, seq: int = 128, batch: int = 1, heads: int | None = None) -> Built:
    return Attention().eval(), queries_keys_values(dim, seq, batch, heads)
