"""Importing this fills the rule table. Each file holds one family of ops."""

import torch

from crosspath.paths.xla.rules import (
    attention,
    backward,
    creation,
    distances,
    embeddings,
    fourier,
    indexing,
    layers,
    matmuls,
    pointwise,
    pooling,
    reductions,
    resampling,
    shapes,
)

__all__ = [
    "KEPT_WHOLE",
    "attention",
    "backward",
    "creation",
    "distances",
    "embeddings",
    "fourier",
    "indexing",
    "layers",
    "matmuls",
    "pointwise",
    "pooling",
    "reductions",
    "resampling",
    "shapes",
]

_aten = torch.ops.aten
# Decomposed, these would reach XLA in a form that it compiles less well than its own.
KEPT_WHOLE = (
    _aten.linear.default,
    _aten.rms_norm.default,
    _aten.scaled_dot_product_attention.default,
    _aten.silu.default,
    # These would keep their values, and lose their gradients.
    _aten.detach.default,
    _aten.linalg_vector_norm.default,
)
