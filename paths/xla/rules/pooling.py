"""Maxima and averages over windows."""

import math
from typing import Any

import jax.numpy as jnp
import numpy
from jax import lax

from crosspath.paths.xla.rules.layers import Ints, each
from crosspath.paths.xla.rules.pointwise import div
from crosspath.paths.xla.table import Array, OpContext, extremes, rule


def _max_pool(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices", takes_op=True)
    def lower(
        op: OpContext,
        x: Array,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Array, Array | None]:
        window = _Window(x.shape, op.shape[-rank:], kernel, stride, padding, dilation)
        # JAX cannot differentiate the maximum of a dilated window.
        if 1 not in op.used_results and set(dilation) == {1}:
            return window.reduce(x, extremes(x.dtype)[0], lax.max), None
        return window.largest(x)


def average_pool(
    x: Array,
    sizes: Ints,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    window = _Window(x.shape, sizes, kernel, stride, padding, (1,))
    divisor = divisor_override or window.counts(count_include_pad).astype(x.dtype)
    total = window.reduce(x, 0, lax.add)
    return div(total, divisor, None if jnp.issubdtype(x.dtype, jnp.floating) else "trunc")


def _average_pool(rank: int) -> None:
    @rule(f"avg_pool{rank}d", casting="compute", takes_op=True)
    def lower(op: OpContext, x: Array, *args: Any, **kwargs: Any) -> Array:
        return average_pool(x, op.shape[-rank:], *args, **kwargs)


for _rank in (2, 3):
    _max_pool(_rank)
    _average_pool(_rank)


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", casting="compute")
def adaptive_average_pool(x: Array, sizes: Ints) -> Array:
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[axis]
        bounds = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        x = jnp.stack([lax.slice_in_dim(x, a, b, axis=axis).mean(axis) for a, b in bounds], axis)
    return x


def _larger(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two values with their positions."""
    (x, i), (y, j) = a, b
    wins = (x > y) | ((x == y) & (i < j)) | ((x != x) & ((y == y) | (i > j)))
    return lax.select(wins, x, y), lax.select(wins, i, j)


class _Window:
    """A pooling window over the last dimensions, padded to give them the lengths `sizes`."""

    def __init__(
        self, shape: Ints, sizes: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints
    ) -> None:
        rank = len(sizes)
        given = (kernel, stride or kernel, padding, dilation)
        self._kernel, self._stride, self._padding, self._dilation = (
            numpy.array(each(values, rank)) for values in given
        )
        self._before, self._after = numpy.array(shape[-rank:]), numpy.array(sizes)
        self._leading = len(shape) - rank

    def reduce(self, x: Array, start: Any, combine: Any) -> Array:
        span = (self._after - 1) * self._stride + (self._kernel - 1) * self._dilation + 1
        high = numpy.maximum(span - self._before - self._padding, 0)
        edges = [(0, 0)] * self._leading + list(
            zip(self._padding.tolist(), high.tolist(), strict=True)
        )
        kernel, stride, dilation = (
            [1] * self._leading + values.tolist()
            for values in (self._kernel, self._stride, self._dilation)
        )
        return lax.reduce_window(
            x, numpy.array(start, x.dtype), combine, kernel, stride, edges, None, dilation
        )

    def largest(self, x: Array) -> tuple[Array, Array]:
        """Each window's maximum and its flat position: the first of equals, or the last NaN."""
        members = self._members()
        flat = x.reshape(*x.shape[: self._leading], self._before.prod())
        values = lax.stop_gradient(flat).at[..., members].get(mode="promise_in_bounds")
        start = (numpy.array(extremes(x.dtype)[0], x.dtype), numpy.int32(flat.shape[-1] - 1))
        places = jnp.broadcast_to(members, values.shape)
        _, index = lax.reduce((values, places), start, _larger, [values.ndim - 1])
        top = jnp.take_along_axis(flat, index, -1, mode="promise_in_bounds")
        shape = (*x.shape[: self._leading], *self._after)
        return top.reshape(shape), index.reshape(shape)

    def _members(self) -> numpy.ndarray:
        """The flat positions in each window. Padding stands as a repeat of a real position."""
        members = numpy.zeros((1, 1), int)
        for axis, size in enumerate(self._before):
            starts = numpy.arange(self._after[axis]) * self._stride[axis] - self._padding[axis]
            places = starts[:, None] + numpy.arange(self._kernel[axis]) * self._dilation[axis]
            inside = (places >= 0) & (places < size)
            places = numpy.where(inside, places, (places * inside).max(1, keepdims=True))
            members = members[:, None, :, None] * size + places[:, None, :]
            members = members.reshape(-1, math.prod(members.shape[2:]))
        return members.astype(numpy.int32)

    def counts(self, include_padding: bool) -> numpy.ndarray:
        """How many values each window averages."""
        counts = numpy.ones(())
        for axis, size in enumerate(self._before):
            edge = self._padding[axis] if include_padding else 0
            starts = numpy.arange(self._after[axis]) * self._stride[axis] - self._padding[axis]
            covered = (starts + self._kernel[axis]).clip(max=size + edge) - starts.clip(min=-edge)
            counts = numpy.multiply.outer(counts, covered)
        return counts
