"""RMSNorm written out op by op, for a compiler to fuse."""

import torch
from torch import Tensor, nn

from crosspath.models.parts import Built, as_if_trained

PRESETS = {"rmsnorm-8b": {"dim": 4096, "seq": 2048}}


class RMSNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        mean_square = wide.square().mean(dim=-1, keepdim=True)
        return self.weight * (wide * torch.rsqrt(mean_square + 1e-5)).to(x.dtype)


def build(dim: int = 512, seq: int = 128, batch: int = 1) -> Built:
    return as_if_trained(RMSNorm(dim)), (torch.randn(batch, seq, dim),)
