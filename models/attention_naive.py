"""The same attention written out, with its score matrix in memory."""

import torch
from torch import Tensor, nn

from crosspath.models.attention import queries_keys_values
from crosspath.models.parts import Built

PRESETS = {"attention-naive-8b": {"dim": 4096, "heads": 32, "seq": 2048}}


class NaiveAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        position = torch.arange(q.shape[-2], device=q.device)
        scores = scores.masked_fill(position[None, :] > position[:, None], -torch.inf)
        return scores.softmax(dim=-1) @ v


def build(dim: int = 512, seq: int = 128, batch: int = 1, heads: int | None = None) -> Built:
    return NaiveAttention().eval(), queries_keys_values(dim, seq, batch, heads)
