"""T5 decoder layer: self-attention with a position bias, then cross-attention."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.parts import Built, as_if_trained, head_count, merge_heads, split_heads

PRESETS = {
    "t5-base": {"dim": 768, "heads": 12, "seq": 128, "source": 512, "batch": 8},
    "t5-large": {"dim": 1024, "heads": 16, "seq": 128, "source": 512, "batch": 8},
}
BUCKETS = 32
MAX_DISTANCE = 128


def distance_buckets(distance: Tensor) -> Tensor:
    """Near distances get a bucket each; far ones share buckets that widen logarithmically."""
    near = BUCKETS // 2
    spread = torch.log(distance.clamp(min=near).float() / near) / math.log(MAX_DISTANCE / near)
    far = (near + (spread * near).long()).clamp(max=BUCKETS - 1)
    return torch.where(distance < near, distance.clamp(min=0), far)


class T5Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (
            nn.Linear(dim, dim, bias=False) for _ in range(4)
        )

    def forward(self, x: Tensor, context: Tensor, bias: Tensor | None = None) -> Tensor:
        q = split_heads(self.query(x), self.heads)
        k = split_heads(self.key(context), self.heads)
        v = split_heads(self.value(context), self.heads)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=1.0)
        return self.out(merge_heads(attended))


class T5DecoderLayer(nn.Module):
    def __init__(self, dim: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.position_bias = nn.Embedding(BUCKETS, heads)
        self.self_norm, self.cross_norm, self.mlp_norm = (
            nn.RMSNorm(dim, eps=1e-6) for _ in range(3)
        )
        self.self_attention = T5Attention(dim, heads)
        self.cross_attention = T5Attention(dim, heads)
        self.up = nn.Linear(dim, hidden, bias=False)
        self.down = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor, encoded: Tensor) -> Tensor:
        position = torch.arange(x.shape[1], device=x.device)
        distance = position[:, None] - position[None, :]
        bias = self.position_bias(distance_buckets(distance)).permute(2, 0, 1)
        bias = bias.masked_fill(distance < 0, -torch.inf)[None]
        h = self.self_norm(x)
        x = x + self.self_attention(h, h, bias)
        x = x + self.cross_attention(self.cross_norm(x), encoded)
        return x + self.down(F.relu(self.up(self.mlp_norm(x))))


def build(
    dim: int = 256,
    seq: int = 64,
    source: int = 128,
    batch: int = 1,
    heads: int | None = None,
    hidden: int | None = None,
) -> Built:
    layer = T5DecoderLayer(dim, head_count(dim, heads), hidden or 4 * dim)
    return as_if_trained(layer), (torch.randn(batch, seq, dim), torch.randn(batch, source, dim))
