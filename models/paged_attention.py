"""One query a sequence, on keys and values that a block table finds in a pool of pages."""

import torch
from torch import Tensor, nn

from crosspath.models.llama import kv_head_count
from crosspath.models.parts import Built, head_count
from crosspath.models.serving import grouped_attention, room_for, uneven_lengths

PRESETS = {
    "paged-attention-8b": {"dim": 4096, "heads": 32, "kv_heads": 8, "context": 2048, "batch": 32},
}
TOKEN_AXES = (0,)


def gather_pages(pool: Tensor, block_table: Tensor) -> Tensor:
    """[kv_heads, pages, page, head_dim] to [batch, kv_heads, context, head_dim]."""
    return pool[:, block_table].flatten(2, 3).transpose(0, 1)


class PagedAttention(nn.Module):
    def forward(
        self, q: Tensor, key_pool: Tensor, value_pool: Tensor, block_table: Tensor, lengths: Tensor
    ) -> Tensor:
        keys = gather_pages(key_pool, block_table)
        values = gather_pages(value_pool, block_table)
        visible = torch.arange(keys.shape[2], device=q.device) < lengths[:, None, None]
        return grouped_attention(q, keys, values, visible)


def build(
    dim: int = 512,
    context: int = 256,
    batch: int = 4,
    page: int = 16,
    heads: int | None = None,
    kv_heads: int | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
) -> Built:
    heads = head_count(dim, heads)
    kv_heads, head_dim = kv_head_count(heads, kv_heads), dim // heads
    width, max_width = (-(-n // page) for n in (context, room_for("context", context, max_context)))
    pages = room_for("batch", batch, max_batch) * max_width
    pools = (torch.randn(kv_heads, pages, page, head_dim) for _ in range(2))
    lengths = uneven_lengths(batch, context)
    scattered = torch.randperm(pages)[: batch * width].view(batch, width)
    # Entries past a sequence's end point at page 0, as in a server's padded table.
    block_table = scattered * (torch.arange(width) * page < lengths[:, None])
    q = torch.randn(batch, heads, 1, head_dim)
    return PagedAttention().eval(), (q, *pools, block_table, lengths)
