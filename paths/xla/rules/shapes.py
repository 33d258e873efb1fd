"""Ops that only rearrange values."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy
from jax import lax

from crosspath.paths.xla.table import Array, CannotLower, OpContext, rule

rule("repeat")(jnp.tile)
rule("diagonal")(jnp.diagonal)
rule("view_as_real")(lambda x: jnp.stack([x.real, x.imag], axis=-1))
rule("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))


def along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one dimension."""
    return (*[slice(None)] * (dim % x.ndim), index)


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze", takes_op=True)
def reshape(op: OpContext, x: Array, *_: Any) -> Array:
    return x.reshape(op.shape)


@rule("view.dtype", takes_op=True)
def reinterpret(op: OpContext, x: Array, _dtype: Any) -> Array:
    return x.view(op.dtype)


@rule("resize", takes_op=True)
def resize(op: OpContext, x: Array, *_: Any, **__: Any) -> Array:
    if not op.operands[0].is_contiguous():
        raise CannotLower("a tensor that is not contiguous")
    count = math.prod(op.shape)
    return jnp.pad(x.reshape(-1)[:count], (0, max(count - x.size, 0))).reshape(op.shape)


@rule("expand", takes_op=True)
def expand(op: OpContext, x: Array, *_: Any, **__: Any) -> Array:
    return jnp.broadcast_to(x, op.shape)


@rule("permute")
def permute(x: Array, dims: Sequence[int]) -> Array:
    return jnp.transpose(x, dims)


@rule("flip")
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, tuple(dims)) if x.ndim else x


@rule("select.int")
def select(x: Array, dim: int, index: int) -> Array:
    return x[along(x, dim, index)]


@rule("slice.Tensor")
def take_slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    first, last, _ = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, first, max(first, last), step, dim % x.ndim)


@rule("select_scatter", casting="result")
def select_scatter(x: Array, source: Array, dim: int, index: int) -> Array:
    return lax.dynamic_update_index_in_dim(x, source, index % x.shape[dim], dim % x.ndim)


@rule("slice_scatter", casting="result")
def slice_scatter(
    x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    first, last, _ = slice(start, end, step).indices(x.shape[dim])
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, source, first, dim % x.ndim)
    return x.at[along(x, dim, slice(first, last, step))].set(source)


@rule("diagonal_scatter", casting="result")
def diagonal_scatter(
    x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    steps = numpy.arange(source.shape[-1])
    planes = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    written = planes.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(source)
    return jnp.moveaxis(written, (-2, -1), (dim1, dim2))


@rule("cat", casting="result")
def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    # torch lets an empty vector join tensors of any rank.
    return jnp.concatenate([p for p in parts if p.shape != (0,)] or parts[:1], dim)


@rule("split_with_sizes")
def split_with_sizes(x: Array, sizes: Sequence[int], dim: int = 0) -> Sequence[Array]:
    return lax.split(x, sizes, dim % x.ndim)


@rule("unfold")
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    starts = numpy.arange(0, x.shape[dim] - size + 1, step)
    windows = jnp.take(x, starts[:, None] + numpy.arange(size), dim)
    return jnp.moveaxis(windows, dim % x.ndim + 1, -1)


@rule("constant_pad_nd")
def constant_pad(x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    edges = [(pad[i], pad[i + 1], 0) for i in range(0, len(pad), 2)]
    edges += [(0, 0, 0)] * (x.ndim - len(edges))
    return lax.pad(x, jnp.asarray(value, x.dtype), edges[::-1])


@rule("as_strided", takes_op=True)
def as_strided(
    op: OpContext, x: Array, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Array:
    source = op.operands[0]
    order = sorted(range(x.ndim), key=lambda dim: -source.stride(dim))
    start = 0 if offset is None else offset - source.storage_offset()
    steps = numpy.ix_(*(numpy.arange(n) * step for n, step in zip(size, stride, strict=True)))
    index = numpy.asarray(start + sum(steps))
    inside = not index.size or (index.min() >= 0 and index.max() < x.size)
    if not (inside and source.permute(order).is_contiguous()):
        raise CannotLower("a view that reaches outside its tensor, or into the gaps of a slice")
    in_memory_order = jnp.transpose(x, order).reshape(-1)
    if numpy.array_equal(index.reshape(-1), numpy.arange(x.size)):
        return in_memory_order.reshape(size)
    return in_memory_order[index]
