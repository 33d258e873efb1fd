"""Quantized matmuls, and the grouped ones of a mixture of experts."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.table import Array, CannotLower, rule, upcast


@rule("_int_mm")
def int8_product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.int32)


@rule("_scaled_mm")
def fp8_product(
    left: Array,
    right: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Array:
    if scale_result is not None or scale_a.size not in (1, left.shape[0]):
        raise CannotLower("scales other than one for a tensor or for a row")
    wide = jnp.matmul(left, right, precision="default", preferred_element_type=jnp.float32)
    matmul = wide * scale_a * scale_b
    return matmul if bias is None else matmul + bias


@rule("crosspath::int4_linear")
def int4_linear(rows: Array, codes: Array, scales: Array) -> Array:
    halves = lax.bitcast_convert_type(codes, jnp.uint4).reshape(*scales.shape, -1)
    groups = (halves.astype(scales.dtype) - 8) * scales[..., None]
    return rows @ groups.reshape(len(codes), -1).T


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
