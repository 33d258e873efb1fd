"""What a mixture of experts needs: counting each expert's rows, and multiplying them by group."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.table import Array, CannotLower, rule, upcast


# transformers has an op of its own for the dtypes that torch's cannot be traced in.
@rule("_grouped_mm", "transformers::grouped_mm_fallback", casting="result")
def grouped_product(
    a: Array, b: Array, offs: Array | None = None, bias: Array | None = None, out_dtype: Any = None
) -> Array:
    if bias is not None:
        raise CannotLower("a bias")
    if offs is None:
        return a @ b
    sizes = jnp.diff(offs, prepend=0).astype(jnp.int32)
    if b.ndim == 3:
        return lax.ragged_dot(a, b, sizes)
    if a.ndim == 3:
        return lax.ragged_dot(b.T, a.mT, sizes).T
    contracted = lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])
    return lax.ragged_dot_general(a, b, sizes, contracted)


@rule("histc.default")
def histogram(x: Array, bins: int = 100, min: Any = 0, max: Any = 0) -> Array:
    x = upcast(x).reshape(-1)
    low, high = jnp.asarray(min, x.dtype), jnp.asarray(max, x.dtype)
    if min == max and x.size:
        low, high = x.min(), x.max()
    low, high = low - (low == high), high + (low == high)
    # Behind the barrier XLA cannot divide by multiplying, which moves values across a bin's edge.
    width = lax.optimization_barrier(jnp.broadcast_to(high - low, x.shape))
    place = ((x - low) * bins / width).astype(int).clip(0, bins - 1)
    return jnp.zeros(bins, int).at[place].add(((x >= low) & (x <= high)).astype(int))
