"""A language model as one step of greedy decoding, with all its state on the device."""

from typing import Any

import torch
from torch import Tensor, nn

from crosspath.capture.internals.names import assert_async
from crosspath.models.decode import KVCache
from crosspath.models.llama import rope, rope_tables
from crosspath.models.parts import merge_heads, split_heads
from crosspath.models.serving import at_least_float32, grouped_attention

# In place of a token: nothing, before a shorter prompt; and the token that the last call picked.
PAD, PICKED = -1, -2


class DecodeStep(nn.Module):
    """Takes [batch, n] further tokens, and returns the logits of the one after them.

    A prompt and a single token go through the same code. Feeding it PICKED continues the text
    without the host seeing a token. Once the cache is full, its last place is written over, so
    that a step can be timed for as long as it takes. One that is to ship raises instead.
    """

    length: Tensor
    picked: Tensor
    text: Tensor

    def __init__(self, model: Any, batch: int, context: int) -> None:
        super().__init__()
        self.model, self.raises_when_full = model, False
        self.length = nn.Buffer(torch.zeros(batch, 1, dtype=torch.int64))
        self.picked = nn.Buffer(torch.zeros(batch, 1, dtype=torch.int64))
        # Each picked token, at its position.
        self.text = nn.Buffer(torch.zeros(batch, context, dtype=torch.int64))

    def forward(self, tokens: Tensor, *memory: Tensor) -> Tensor:
        batch, context = self.text.shape
        tokens = torch.where(tokens == PICKED, self.picked, tokens)
        is_real = tokens != PAD
        positions = self.length + is_real.long().cumsum(1) - 1
        if self.raises_when_full:
            fits = (positions < context - 1).all()
            assert_async(fits, f"the text has at most {context - 1} tokens")
        positions = positions.clamp(0, context - 2)
        # Padding is written to a last place, which no real token sees.
        slots = torch.where(is_real, positions, context - 1)
        logits = self.last_logits(torch.where(is_real, tokens, 0), positions, slots, *memory)
        self.length.copy_(positions[:, -1:] + 1)
        # ONNX Runtime has no ArgMax in bfloat16.
        self.picked.copy_(at_least_float32(logits).argmax(-1, keepdim=True))
        self.text[torch.arange(batch, device=tokens.device)[:, None], self.length] = self.picked
        return logits

    def empty(self) -> None:
        """As before any text. A new cache holds noise, by which a dropped mask shows."""
        caches = [module for module in self.modules() if isinstance(module, KVCache)]
        for owner in (self, *caches):
            for buffer in owner.buffers(recurse=False):
                buffer.zero_()

    def encoder(self) -> tuple[nn.Module, tuple[Tensor, ...]] | None:
        """If it has one: a module that gives the `memory` for each call, and its arguments."""
        return None

    def memory(self) -> tuple[Tensor, ...]:
        return found[0](*found[1]) if (found := self.encoder()) else ()

    def last_logits(self, tokens: Tensor, positions: Tensor, slots: Tensor, *_: Tensor) -> Tensor:
        raise NotImplementedError

    def plain_logits(self, tokens: Tensor, last: int, row: int = 0) -> Tensor:
        """Those of the last positions, from the model's own forward pass with no cache.

        `tokens` start at this row of the batch.
        """
        raise NotImplementedError


def attend_with_cache(
    cache: nn.Module,
    qkv: tuple[Tensor, Tensor, Tensor],
    slots: Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    keys, values = cache(*qkv[1:], slots)
    behind = slots[..., None] - torch.arange(keys.shape[2], device=slots.device)
    visible = (behind >= 0) & (behind < window) if window else behind >= 0
    return grouped_attention(qkv[0], keys, values, visible, scale, softcap)


class LlamaStep(DecodeStep):
    def __init__(self, model: Any, batch: int, context: int) -> None:
        super().__init__(model, batch, context)
        head_dim = model.cos.shape[1]
        model.cos, model.sin = map(nn.Buffer, rope_tables(context, head_dim))
        kv_heads = model.layers[0].kv_heads
        self.caches = nn.ModuleList(
            KVCache(batch, kv_heads, context, head_dim) for _ in model.layers
        )

    def last_logits(self, tokens: Tensor, positions: Tensor, slots: Tensor, *_: Tensor) -> Tensor:
        model = self.model
        x = model.embedding(tokens)
        cos = model.cos[positions][:, None]
        sin = model.sin[positions][:, None]
        for layer, cache in zip(model.layers, self.caches, strict=True):
            h = layer.attention_norm(x)
            q = rope(split_heads(layer.query(h), layer.heads), cos, sin)
            k = rope(split_heads(layer.key(h), layer.kv_heads), cos, sin)
            v = split_heads(layer.value(h), layer.kv_heads)
            x = x + layer.out(merge_heads(attend_with_cache(cache, (q, k, v), slots)))
            x = x + layer.mlp(layer.mlp_norm(x))
        return model.head(model.norm(x[:, -1]))

    def plain_logits(self, tokens: Tensor, last: int, row: int = 0) -> Tensor:
        return self.model(tokens)[:, -last:]
