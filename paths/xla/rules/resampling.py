"""Resizing images, and reading them between their pixels."""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy

from crosspath.paths.xla.table import Array, OpContext, rule

Factors = Sequence[float] | None


@rule("upsample_nearest2d.vec", "upsample_nearest3d.vec", takes_op=True)
def nearest(op: OpContext, x: Array, _size: Any, factors: Factors) -> Array:
    for axis, before, after, step in _axes(op, x, factors):
        # torch picks the source pixel in float32.
        source = numpy.arange(after, dtype=numpy.float32) * numpy.float32(step)
        x = jnp.take(x, source.astype(int).clip(max=before - 1), axis)
    return x


@rule("upsample_bilinear2d.vec", "upsample_trilinear3d.vec", casting="compute", takes_op=True)
def linear(op: OpContext, x: Array, _size: Any, align_corners: bool, factors: Factors) -> Array:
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


def _axes(op: OpContext, x: Array, factors: Factors) -> Iterator[tuple[int, int, int, float]]:
    """Each resized axis: its length before and after, and the source pixels to a new one."""
    for axis in range(2, x.ndim):
        before, after = x.shape[axis], op.shape[axis]
        if before != after:
            yield axis, before, after, 1 / factors[axis - 2] if factors else before / after


@rule("grid_sampler_2d", "grid_sampler_3d", casting="compute")
def grid_sample(x: Array, grid: Array, mode: int, padding_mode: int, align_corners: bool) -> Array:
    how = ("linear", "nearest", "cubic")[mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    sizes = x.shape[2:]
    # The grid gives x first, which is the image's last dimension.
    taps = [
        _taps(grid[..., -1 - axis], size, how, padding, align_corners)
        for axis, size in enumerate(sizes)
    ]
    batch = jnp.arange(x.shape[0]).reshape(-1, *[1] * len(sizes))
    channels_last, terms = jnp.moveaxis(x, 1, -1), []
    for corner in itertools.product(*taps):
        pixels, weights = zip(*corner, strict=True)
        values = channels_last.at[batch, *pixels].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        terms.append(values * reduce(jnp.multiply, weights)[..., None])
    return jnp.moveaxis(sum(terms[1:], terms[0]), -1, 1)


def _taps(
    coordinate: Array, size: int, how: str, padding: str, align_corners: bool
) -> list[tuple[Array, Array]]:
    """Along one axis, the pixels that a point reads and the weight of each."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)

    def brought_inside(place: Array) -> Array:
        if padding == "reflection" and span:
            place = low + span - jnp.abs((place - low) % (2 * span) - span)
        return place if padding == "zeros" else place.clip(0, size - 1)

    place = (coordinate + 1) * (span / 2) + low
    if how == "cubic":
        before = jnp.floor(place)
        return [
            (brought_inside(before + step).astype(int), _cubic_weight(place - before, step))
            for step in (-1, 0, 1, 2)
        ]
    place = brought_inside(place)
    if how == "nearest":
        return [(jnp.round(place).astype(int), jnp.ones_like(place))]
    before = jnp.floor(place)
    return [(before.astype(int), before + 1 - place), (before.astype(int) + 1, place - before)]


def _cubic_weight(share: Array, step: int) -> Array:
    """Keys' cubic kernel, with torch's a = -0.75."""
    a, distance = -0.75, share - step if step <= 0 else step - share
    if step in (0, 1):
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return a * (((distance - 5) * distance + 8) * distance - 4)
