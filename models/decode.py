"""Llama layer decoding one token a sequence, against a KV cache written in place."""

import torch
from torch import Tensor, nn

from crosspath.models.llama import layer_sizes, rope, rope_tables
from crosspath.models.mlp import SwiGLU
from crosspath.models.parts import Built, as_if_trained, merge_heads, split_heads
from crosspath.models.serving import grouped_attention, room_for, uneven_lengths

PRESETS = {
    "decode-8b": {"dim": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336, "context": 2048},
}
TOKEN_AXES = (0, 1)


class KVCache(nn.Module):
    def __init__(self, batch: int, kv_heads: int, context: int, head_dim: int) -> None:
        super().__init__()
        # Filled to the end, as a reused cache is, so that a dropped mask shows.
        self.keys = nn.Buffer(torch.randn(batch, kv_heads, context, head_dim))
        self.values = nn.Buffer(torch.randn(batch, kv_heads, context, head_dim))

    def forward(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Writes the new keys and values, and returns views of the sequences in use."""
        batch, kv_heads = k.shape[:2]
        sequence = torch.arange(batch, device=k.device)[:, None, None]
        head = torch.arange(kv_heads, device=k.device)[None, :, None]
        self.keys[sequence, head, positions[:, None]] = k.to(self.keys.dtype)
        self.values[sequence, head, positions[:, None]] = v.to(self.values.dtype)
        return self.keys[:batch], self.values[:batch]


class DecodeLayer(nn.Module):
    def __init__(
        self, dim: int, heads: int, kv_heads: int, hidden: int, max_batch: int, max_context: int
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads
        head_dim = dim // heads
        self.attention_norm = nn.RMSNorm(dim, eps=1e-5)
        self.query = nn.Linear(dim, dim, bias=False)
        self.key = nn.Linear(dim, kv_heads * head_dim, bias=False)
        self.value = nn.Linear(dim, kv_heads * head_dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)
        self.mlp_norm = nn.RMSNorm(dim, eps=1e-5)
        self.mlp = SwiGLU(dim, hidden)
        self.cache = KVCache(max_batch, kv_heads, max_context, head_dim)
        self.cos, self.sin = map(nn.Buffer, rope_tables(max_context, head_dim))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` is [batch, tokens]. Being data, it grows without changing any shape."""
        h = self.attention_norm(x)
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        q = rope(split_heads(self.query(h), self.heads), cos, sin)
        k = rope(split_heads(self.key(h), self.kv_heads), cos, sin)
        keys, values = self.cache(k, split_heads(self.value(h), self.kv_heads), positions)
        visible = torch.arange(keys.shape[2], device=x.device) <= positions[..., None]
        x = x + self.out(merge_heads(grouped_attention(q, keys, values, visible)))
        return x + self.mlp(self.mlp_norm(x))


def build(
    dim: int = 512,
    context: int = 256,
    batch: int = 1,
    heads: int | None = None,
    kv_heads: int | None = None,
    hidden: int | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
) -> Built:
    layer = DecodeLayer(
        dim,
        *layer_sizes(dim, heads, kv_heads, hidden),
        room_for("batch", batch, max_batch),
        room_for("context", context, max_context),
    )
    positions = uneven_lengths(batch, context)[:, None] - 1
    return as_if_trained(layer), (torch.randn(batch, 1, dim), positions)
