"""Resizing images."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy

from crosspath.paths.xla.table import Array, Op, rule

Factors = Sequence[float] | None


@rule("upsample_nearest2d.vec", "upsample_nearest3d.vec", takes_op=True)
def nearest(op: Op, x: Array, _size: Any, factors: Factors) -> Array:
    for axis, before, after, step in _axes(op, x, factors):
        # torch picks the source pixel in float32.
        source = numpy.arange(after, dtype=numpy.float32) * numpy.float32(step)
        x = jnp.take(x, source.astype(int).clip(max=before - 1), axis)
    return x


@rule("upsample_bilinear2d.vec", "upsample_trilinear3d.vec", casting="compute", takes_op=True)
def linear(op: Op, x: Array, _size: Any, align_corners: bool, factors: Factors) -> Array:
    for axis, before, after, step in _axes(op, x, factors):
        if align_corners:
            source = numpy.linspace(0, before - 1, after)
        else:
            source = ((numpy.arange(after) + 0.5) * step - 0.5).clip(0, before - 1)
        low = source.astype(int)
        share = (source - low).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
        high = jnp.take(x, (low + 1).clip(max=before - 1), axis)
        x = jnp.take(x, low, axis) * (1 - share) + high * share
    return x


def _axes(op: Op, x: Array, factors: Factors) -> Iterator[tuple[int, int, int, float]]:
    """Each resized axis: its length before and after, and the source pixels to a new one."""
    for axis in range(2, x.ndim):
        before, after = x.shape[axis], op.shape[axis]
        if before != after:
            yield axis, before, after, 1 / factors[axis - 2] if factors else before / after
