"""Mixtral's mixture of experts: top-k routing over SwiGLU experts, with no token dropped."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.parts import Built
from crosspath.models.serving import at_least_float32

PRESETS = {"moe-8x7b": {"dim": 4096, "hidden": 14336, "batch": 32, "seq": 1}}
TOKEN_AXES = (0, 1)


class MixtureOfExperts(nn.Module):
    """Every expert sees every token, and routing weighs the unchosen ones by zero.

    That keeps shapes fixed, at experts / top_k times the arithmetic. A decoding batch reads
    nearly every expert's weights anyway.
    """

    def __init__(self, dim: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.experts, self.top_k = experts, top_k
        self.router = nn.Linear(dim, experts, bias=False)
        # The experts lie side by side, so each projection is one matmul.
        self.gate = nn.Linear(dim, experts * hidden, bias=False)
        self.up = nn.Linear(dim, experts * hidden, bias=False)
        self.down = nn.Linear(experts * hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # In a half type, rounding would often decide between two experts.
        scores = F.linear(at_least_float32(x), at_least_float32(self.router.weight))
        best, chosen = scores.topk(self.top_k, dim=-1)
        shares = best.softmax(dim=-1).to(scores.dtype)
        routing = torch.zeros_like(scores).scatter(-1, chosen, shares).to(x.dtype)
        h = (F.silu(self.gate(x)) * self.up(x)).unflatten(-1, (self.experts, -1))
        return self.down((h * routing[..., None]).flatten(-2))


def build(
    dim: int = 256,
    seq: int = 8,
    batch: int = 4,
    experts: int = 8,
    top_k: int = 2,
    hidden: int | None = None,
) -> Built:
    if top_k > experts:
        raise ValueError(f"top_k={top_k} is more than experts={experts}; set a smaller top_k")
    block = MixtureOfExperts(dim, hidden or dim * 7 // 2, experts, top_k)
    return block.eval(), (torch.randn(batch, seq, dim),)
