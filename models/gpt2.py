"""GPT-2 decoder layer: LayerNorm first, causal attention, tanh GELU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.parts import Built, as_if_trained, head_count, merge_heads, split_heads

PRESETS = {
    "gpt2-small": {"dim": 768, "heads": 12, "seq": 1024},
    "gpt2-xl": {"dim": 1600, "heads": 25, "seq": 1024},
}


class GPT2Layer(nn.Module):
    def __init__(self, dim: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.mlp_norm = nn.LayerNorm(dim)
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = (split_heads(part, self.heads) for part in qkv.chunk(3, dim=-1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(merge_heads(attended))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


def build(
    dim: int = 256,
    seq: int = 128,
    batch: int = 1,
    heads: int | None = None,
    hidden: int | None = None,
) -> Built:
    layer = GPT2Layer(dim, head_count(dim, heads), hidden or 4 * dim)
    return as_if_trained(layer), (torch.randn(batch, seq, dim),)
