"""Quantised matmuls as XLA's dots on low-precision operands."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.table import Array, CannotLower, rule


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
