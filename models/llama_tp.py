"""The Llama layer with a tensor-parallel plan, for --ranks."""

import torch

from crosspath.models.llama import LlamaLayer, layer_sizes, rope_tables
from crosspath.models.parts import Built, as_if_trained

PRESETS = {
    "llama-tp-8b": {"dim": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336, "seq": 2048},
    "llama-tp-70b": {"dim": 8192, "heads": 64, "kv_heads": 8, "hidden": 28672, "seq": 2048},
}


class ParallelLlamaLayer(LlamaLayer):
    sequence_parallel = False


def sharding(layer: ParallelLlamaLayer) -> dict[str, list[str]]:
    """Each rank has some of the heads, and some of the feed-forward part's width."""
    return {
        "counts": ["heads", "kv_heads"],
        "columns": ["query", "key", "value", "mlp.gate", "mlp.up"],
        "rows": ["out", "mlp.down"],
        "sequence": ["attention_norm", "mlp_norm"] if layer.sequence_parallel else [],
    }


def build(
    dim: int = 512,
    seq: int = 128,
    batch: int = 1,
    heads: int | None = None,
    kv_heads: int | None = None,
    hidden: int | None = None,
    sequence_parallel: bool = False,
) -> Built:
    heads, kv_heads, hidden = layer_sizes(dim, heads, kv_heads, hidden)
    layer = ParallelLlamaLayer(dim, heads, kv_heads, hidden)
    layer.sequence_parallel = sequence_parallel
    return as_if_trained(layer), (torch.randn(batch, seq, dim), *rope_tables(seq, dim // heads))
