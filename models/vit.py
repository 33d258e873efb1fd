"""Vision Transformer: patch embedding, class token and one encoder layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.parts import Built, as_if_trained, head_count, merge_heads, split_heads

PRESETS = {
    "vit-base": {"dim": 768, "heads": 12, "image": 224, "batch": 8},
    "vit-large": {"dim": 1024, "heads": 16, "image": 224, "batch": 8},
}


class ViT(nn.Module):
    def __init__(self, dim: int, heads: int, hidden: int, image: int, patch: int) -> None:
        super().__init__()
        self.heads = heads
        self.patches = nn.Conv2d(3, dim, kernel_size=patch, stride=patch)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, dim))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (image // patch) ** 2 + 1, dim))
        self.attention_norm = nn.LayerNorm(dim, eps=1e-12)
        self.query, self.key, self.value, self.out = (nn.Linear(dim, dim) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(dim, eps=1e-12)
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patches(pixels).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions
        h = self.attention_norm(x)
        q = split_heads(self.query(h), self.heads)
        k = split_heads(self.key(h), self.heads)
        v = split_heads(self.value(h), self.heads)
        x = x + self.out(merge_heads(F.scaled_dot_product_attention(q, k, v)))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def build(
    dim: int = 256,
    image: int = 128,
    patch: int = 16,
    batch: int = 2,
    heads: int | None = None,
    hidden: int | None = None,
) -> Built:
    if image % patch:
        raise ValueError(f"image={image} is not a multiple of patch={patch}")
    model = ViT(dim, head_count(dim, heads), hidden or 4 * dim, image, patch)
    return as_if_trained(model), (torch.randn(batch, 3, image, image),)
