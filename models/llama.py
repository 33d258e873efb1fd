"""Llama decoder layer: RMSNorm, RoPE, grouped-query attention, SwiGLU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.mlp import SwiGLU
from crosspath.models.parts import Built, as_if_trained, head_count, merge_heads, split_heads

PRESETS = {
    "llama-1b": {"dim": 2048, "heads": 32, "kv_heads": 8, "hidden": 8192, "seq": 2048},
    "llama-8b": {"dim": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336, "seq": 2048},
    "llama-70b": {"dim": 8192, "heads": 64, "kv_heads": 8, "hidden": 28672, "seq": 2048},
}
ROPE_BASE = 500_000.0


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class LlamaLayer(nn.Module):
    def __init__(self, dim: int, heads: int, kv_heads: int, hidden: int) -> None:
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads
        kv_dim = dim // heads * kv_heads
        self.attention_norm = nn.RMSNorm(dim, eps=1e-5)
        self.query = nn.Linear(dim, dim, bias=False)
        self.key = nn.Linear(dim, kv_dim, bias=False)
        self.value = nn.Linear(dim, kv_dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)
        self.mlp_norm = nn.RMSNorm(dim, eps=1e-5)
        self.mlp = SwiGLU(dim, hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q = rope(split_heads(self.query(h), self.heads), cos, sin)
        k = rope(split_heads(self.key(h), self.kv_heads), cos, sin)
        v = split_heads(self.value(h), self.kv_heads)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(merge_heads(attended))
        return x + self.mlp(self.mlp_norm(x))


def layer_sizes(
    dim: int, heads: int | None, kv_heads: int | None, hidden: int | None
) -> tuple[int, int, int]:
    """`heads`, `kv_heads` and `hidden`, in Llama 3's proportions where they are not given."""
    heads = head_count(dim, heads)
    kv_heads = kv_head_count(heads, kv_heads)
    if dim // heads % 2:
        raise ValueError(f"RoPE needs an even head size, and dim / heads is {dim // heads}")
    return heads, kv_heads, hidden or dim * 7 // 2


def kv_head_count(heads: int, kv_heads: int | None) -> int:
    kv_heads = kv_heads or (heads // 4 if heads % 4 == 0 else 1)
    if heads % kv_heads:
        raise ValueError(f"heads={heads} is not a multiple of kv_heads={kv_heads}")
    return kv_heads


def rope_tables(length: int, head_dim: int) -> tuple[Tensor, Tensor]:
    frequencies = ROPE_BASE ** -(torch.arange(0, head_dim, 2) / head_dim)
    angles = torch.outer(torch.arange(length), frequencies).repeat(1, 2)
    return angles.cos(), angles.sin()


def build(
    dim: int = 512,
    seq: int = 128,
    batch: int = 1,
    heads: int | None = None,
    kv_heads: int | None = None,
    hidden: int | None = None,
) -> Built:
    heads, kv_heads, hidden = layer_sizes(dim, heads, kv_heads, hidden)
    layer = as_if_trained(LlamaLayer(dim, heads, kv_heads, hidden))
    return layer, (torch.randn(batch, seq, dim), *rope_tables(seq, dim // heads))
