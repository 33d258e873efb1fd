"""Llama's gated feed-forward part (SwiGLU)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.parts import Built

PRESETS = {"mlp-8b": {"dim": 4096, "hidden": 14336, "seq": 2048}}


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(dim, hidden, bias=False)
        self.up = nn.Linear(dim, hidden, bias=False)
        self.down = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def build(dim: int = 512, seq: int = 128, batch: int = 1, hidden: int | None = None) -> Built:
    return SwiGLU(dim, hidden or dim * 7 // 2).eval(), (torch.randn(batch, seq, dim),)
