"""A whole Llama reading a prompt: embedding, decoder layers, norm and head."""

import torch
from torch import Tensor, nn

from crosspath.models.llama import LlamaLayer, layer_sizes, rope_tables
from crosspath.models.parts import Built, as_if_trained
from crosspath.models.serving import room_for

PRESETS = {
    "llama-model-1b": {
        "dim": 2048,
        "layers": 16,
        "heads": 32,
        "kv_heads": 8,
        "hidden": 8192,
        "vocab": 128256,
        "seq": 512,
    },
    "llama-model-8b": {
        "dim": 4096,
        "layers": 32,
        "heads": 32,
        "kv_heads": 8,
        "hidden": 14336,
        "vocab": 128256,
        "seq": 512,
    },
}
TOKEN_AXES = (0, 1)


class Llama(nn.Module):
    def __init__(self, layers: list[LlamaLayer], dim: int, vocab: int, max_seq: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, dim)
        self.layers = nn.ModuleList(layers)
        self.norm = nn.RMSNorm(dim, eps=1e-5)
        self.head = nn.Linear(dim, vocab, bias=False)
        self.cos, self.sin = map(nn.Buffer, rope_tables(max_seq, dim // layers[0].heads))

    def forward(self, tokens: Tensor) -> Tensor:
        seq = tokens.shape[1]
        x, cos, sin = self.embedding(tokens), self.cos[:seq], self.sin[:seq]
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


def build(
    dim: int = 256,
    seq: int = 64,
    batch: int = 1,
    layers: int = 2,
    vocab: int = 4096,
    heads: int | None = None,
    kv_heads: int | None = None,
    hidden: int | None = None,
    max_seq: int | None = None,
) -> Built:
    sizes = layer_sizes(dim, heads, kv_heads, hidden)
    stack = [LlamaLayer(dim, *sizes) for _ in range(layers)]
    model = Llama(stack, dim, vocab, room_for("seq", seq, max_seq))
    return as_if_trained(model), (torch.randint(vocab, (batch, seq)),)
