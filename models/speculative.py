"""Speculative decoding: verify draft tokens in one pass over a KV cache, and count the accepted."""

import math

import torch
from torch import Tensor, nn

from crosspath.models.decode import DecodeLayer
from crosspath.models.llama import layer_sizes
from crosspath.models.parts import Built, as_if_trained
from crosspath.models.serving import at_least_float32, room_for, uneven_lengths

PRESETS = {
    "speculative-8b": {
        "dim": 4096,
        "heads": 32,
        "kv_heads": 8,
        "hidden": 14336,
        "vocab": 128256,
        "context": 2048,
    },
}
TOKEN_AXES = (0, 1)


class Verifier(nn.Module):
    def __init__(self, layer: DecodeLayer, dim: int, vocab: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, dim)
        self.layer = layer
        self.norm = nn.RMSNorm(dim, eps=1e-5)
        self.head = nn.Linear(dim, vocab, bias=False)

    def forward(
        self, tokens: Tensor, positions: Tensor, draft_log_probs: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`tokens` holds each sequence's last certain token, and then its drafts."""
        logits = self.head(self.norm(self.layer(self.embedding(tokens), positions)))
        log_probs = at_least_float32(logits[:, :-1]).log_softmax(dim=-1)
        target_log_probs = log_probs.gather(-1, tokens[:, 1:, None]).squeeze(-1)
        # A draft stands with probability target / draft, and only if all before it do.
        rejected = uniform >= (target_log_probs - draft_log_probs).exp()
        accepted = (rejected.long().cumsum(dim=-1) == 0).sum(dim=-1)
        return accepted, logits


def build(
    dim: int = 512,
    context: int = 256,
    batch: int = 4,
    drafts: int = 4,
    vocab: int = 4096,
    heads: int | None = None,
    kv_heads: int | None = None,
    hidden: int | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
) -> Built:
    if context <= drafts:
        raise ValueError(f"context={context} includes the drafts, so set it above drafts={drafts}")
    layer = DecodeLayer(
        dim,
        *layer_sizes(dim, heads, kv_heads, hidden),
        room_for("batch", batch, max_batch),
        room_for("context", context, max_context),
    )
    verifier = as_if_trained(Verifier(layer, dim, vocab))
    tokens = torch.randint(vocab, (batch, 1 + drafts))
    positions = uneven_lengths(batch, context - drafts)[:, None] - 1 + torch.arange(1 + drafts)
    # The drafts come from a uniform distribution, of which random weights accept about 3 in 4.
    draft_log_probs = torch.full((batch, drafts), -math.log(vocab))
    return verifier, (tokens, positions, draft_log_probs, torch.rand(batch, drafts))
