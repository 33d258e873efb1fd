"""What the reference blocks share."""

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]

DEFAULT_HEAD_DIM = 64


def head_count(dim: int, heads: int | None) -> int:
    heads = heads or max(1, dim // DEFAULT_HEAD_DIM)
    if dim % heads:
        raise ValueError(f"dim={dim} does not divide into {heads} heads; set dim or heads")
    return heads


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, seq, dim] to [batch, heads, seq, dim / heads]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def as_if_trained(block: nn.Module) -> nn.Module:
    """Eval mode, with gains and biases moved off 1 and 0, where a dropped one would not show."""
    with torch.no_grad():
        for parameter in block.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.empty_like(parameter).uniform_(-0.1, 0.1))
    return block.eval()
