"""Fourier transforms, one dimension at a time, because XLA takes at most three together."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from crosspath.paths.xla.table import Array, OpContext, rule


@rule("_fft_c2c")
def complex_to_complex(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x / _divisor(x.shape, dims, normalization)


@rule("_fft_r2c")
def real_to_complex(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    last = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dims[-1])
    return complex_to_complex(last, dims[:-1], 0, True) / _divisor(x.shape, dims, normalization)


@rule("_fft_c2r", takes_op=True)
def complex_to_real(
    op: OpContext, x: Array, dims: Sequence[int], normalization: int, size: int
) -> Array:
    others = complex_to_complex(x, dims[:-1], 0, False)
    result = jnp.fft.irfft(others, size, dims[-1], norm="forward")
    return result / _divisor(op.shape, dims, normalization)


def _divisor(shape: Sequence[int], dims: Sequence[int], normalization: int) -> float:
    """torch's choices 0, 1 and 2 divide by one, by the length's root, and by the length."""
    return math.prod(shape[dim] for dim in dims) ** (normalization / 2)
