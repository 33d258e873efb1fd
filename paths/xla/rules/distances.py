"""Norms of vectors, and distances between them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy

from crosspath.paths.xla.arrays import jax_dtype
from crosspath.paths.xla.rules.pointwise import absolute, power
from crosspath.paths.xla.rules.reductions import Dims, axes
from crosspath.paths.xla.table import Array, rule, upcast


@rule("linalg_vector_norm")
def vector_norm(
    x: Array, order: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    x = upcast(x) if dtype is None else upcast(x.astype(jax_dtype(dtype)))
    sizes = x if order == 2 and not jnp.iscomplexobj(x) else absolute(x)
    over: dict[str, Any] = {"axis": axes(x, dim), "keepdims": keepdim}
    if order == 0:
        return (sizes != 0).sum(**over)
    if math.isinf(order):
        return sizes.max(**over, initial=0) if order > 0 else sizes.min(**over)
    if order < 0:
        return (sizes**order).sum(**over) ** (1 / order)
    return _power(_power(sizes, order).sum(**over), 1 / order)


@rule("_cdist_forward")
def all_distances(a: Array, b: Array, order: float, _compute_mode: int | None) -> Array:
    return vector_norm(upcast(a)[..., :, None, :] - b[..., None, :, :], order, -1)


@rule("_pdist_forward")
def distances_within(x: Array, order: float = 2) -> Array:
    first, second = numpy.triu_indices(x.shape[0], 1)
    return vector_norm(upcast(x)[first] - x[second], order, -1)


def _power(x: Array, exponent: float) -> Array:
    """A root's slope at zero is infinite, and torch takes it as zero there."""
    if exponent >= 1:
        return power(x, exponent)
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if exponent == 0.5 else safe**exponent)
