"""BERT encoder layer: attention under a padding mask, LayerNorm last."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.parts import Built, as_if_trained, head_count, merge_heads, split_heads

PRESETS = {
    "bert-base": {"dim": 768, "heads": 12, "seq": 512, "batch": 8},
    "bert-large": {"dim": 1024, "heads": 16, "seq": 512, "batch": 8},
}


class BertLayer(nn.Module):
    def __init__(self, dim: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(dim, dim) for _ in range(4))
        self.attention_norm = nn.LayerNorm(dim, eps=1e-12)
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)
        self.mlp_norm = nn.LayerNorm(dim, eps=1e-12)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        q = split_heads(self.query(x), self.heads)
        k = split_heads(self.key(x), self.heads)
        v = split_heads(self.value(x), self.heads)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=is_token[:, None, None, :])
        x = self.attention_norm(x + self.out(merge_heads(attended)))
        return self.mlp_norm(x + self.down(F.gelu(self.up(x))))


def build(
    dim: int = 256,
    seq: int = 128,
    batch: int = 2,
    heads: int | None = None,
    hidden: int | None = None,
) -> Built:
    layer = BertLayer(dim, head_count(dim, heads), hidden or 4 * dim)
    # Each row is shorter than the one before, down to half the sequence.
    lengths = seq - torch.arange(1, batch + 1) * seq // (2 * batch)
    is_token = torch.arange(seq) < lengths[:, None]
    return as_if_trained(layer), (torch.randn(batch, seq, dim), is_token)
