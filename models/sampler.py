"""Sampling the next token: temperature, top-k and top-p, with the random numbers as inputs."""

import torch
from torch import Tensor, nn

from crosspath.models.parts import Built
from crosspath.models.serving import at_least_float32

PRESETS = {"sampler-8b": {"vocab": 128256, "batch": 32}}
TOKEN_AXES = (0,)


class Sampler(nn.Module):
    def __init__(self, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k

    def forward(
        self, logits: Tensor, temperature: Tensor, top_p: Tensor, gumbel: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each sequence's token, and its log-probability among those that could be drawn."""
        logits = at_least_float32(logits)
        best = logits.topk(self.top_k, dim=-1).values
        probs = (best / temperature[:, None]).softmax(dim=-1)
        in_nucleus = probs.cumsum(dim=-1) - probs < top_p[:, None]
        # Cutting by value keeps equal logits together, in whichever order a sort leaves them.
        cutoff = best.masked_fill(~in_nucleus, torch.inf).amin(dim=-1, keepdim=True)
        scaled = (logits / temperature[:, None]).masked_fill(logits < cutoff, -torch.inf)
        log_probs = scaled.log_softmax(dim=-1)
        token = (log_probs + gumbel).argmax(dim=-1)
        return token, log_probs.gather(-1, token[:, None]).squeeze(-1)


def build(vocab: int = 32000, batch: int = 8, top_k: int = 50) -> Built:
    if top_k > vocab:
        raise ValueError(f"top_k={top_k} is more than vocab={vocab}; set a smaller top_k")
    logits = 3 * torch.randn(batch, vocab)
    temperature = torch.empty(batch).uniform_(0.6, 1.2)
    top_p = torch.empty(batch).uniform_(0.8, 0.95)
    gumbel = -torch.empty(batch, vocab).exponential_().log()
    return Sampler(top_k).eval(), (logits, temperature, top_p, gumbel)
