"""Ops that read or write at positions given by a tensor."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.rules.shapes import along
from crosspath.paths.xla.table import Array, CannotLower, extremes, rule

_MASKS = (bool, jnp.uint8)


@rule("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return jnp.take(x, index.reshape(-1), axis=dim) if x.ndim else x


@rule("index.Tensor", "_unsafe_index")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_subscript(indices)]


@rule("index_put")
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    values = values.astype(x.dtype)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in _MASKS:
        return _put_under_mask(x, *given[0], values, accumulate)
    return _update(x, _subscript(indices), values, "add" if accumulate else "set")


def _put_under_mask(x: Array, dim: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """Each selected position takes the next of `values`, or the only one."""
    mask, rank = mask.astype(bool), x.ndim - mask.ndim + 1
    values = values.reshape(((1,) * rank + values.shape)[-rank:])
    if not values.size:
        return x
    if values.shape[dim] == 1:
        turn = jnp.zeros((1,) * mask.ndim, int)
    else:
        turn = jnp.cumsum(mask.reshape(-1)).reshape(mask.shape) - 1
    spread = jnp.take(values, turn, dim, mode="clip")
    mask = mask.reshape(mask.shape + (1,) * (rank - dim - 1))
    return jnp.where(mask, x + spread if accumulate else spread, x)


@rule("gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, x.dtype)
    x, positions = jnp.atleast_1d(x, index)
    sizes = [x.shape[d] if d == dim % x.ndim else positions.shape[d] for d in range(x.ndim)]
    covered = lax.slice(x, [0] * x.ndim, sizes)
    return jnp.take_along_axis(covered, positions, dim).reshape(index.shape)


@rule("scatter.src", "scatter.value")
def scatter(x: Array, dim: int, index: Array, source: Any) -> Array:
    return _scatter(x, dim, index, source, "set")


@rule("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(x, dim, index, source, "add")


@rule("scatter_reduce")
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    update = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        lowest, highest = extremes(x.dtype)
        neutral = {"add": 0, "multiply": 1, "max": lowest, "min": highest}[update]
        x = _scatter(x, dim, index, neutral, "set")
    result = _scatter(x, dim, index, source, update)
    if reduce != "mean":
        return result
    count = _scatter(jnp.full(x.shape, int(include_self)), dim, index, 1, "add").clip(1)
    return result // count if jnp.issubdtype(x.dtype, jnp.integer) else result / count


@rule("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Any = 1) -> Array:
    target, source = jnp.atleast_1d(x, (source * alpha).astype(x.dtype))
    return _update(target, along(target, dim, index.reshape(-1)), source, "add").reshape(x.shape)


@rule("index_reduce")
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    source = jnp.atleast_1d(source)
    sizes = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    spread = jnp.broadcast_to(index.reshape(sizes), source.shape) if source.size else source
    return scatter_reduce(x, dim, spread, source, reduce, include_self)


@rule("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if not (x.size and source.size):
        return x
    taken = jnp.cumsum(mask.reshape(-1)).reshape(mask.shape)
    return jnp.where(mask, source.reshape(-1)[(taken - 1).clip(0)], x)


def _scatter(x: Array, dim: int, index: Array, source: Any, update: str) -> Array:
    if not index.size:
        return x
    target, index = jnp.atleast_1d(x, index)
    if isinstance(source, Array):
        source = lax.slice(jnp.atleast_1d(source), [0] * index.ndim, index.shape)
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = index
    return _update(target, tuple(grid), jnp.asarray(source, x.dtype), update).reshape(x.shape)


def _update(x: Array, subscript: Any, values: Array, how: str) -> Array:
    if x.dtype == bool:
        how = {"add": "max", "multiply": "min"}.get(how, how)
    if how == "multiply" and jnp.issubdtype(x.dtype, jnp.floating):
        return _multiply_at(x, subscript, values)
    return getattr(x.at[subscript], how)(values)


@jax.custom_jvp
def _multiply_at(x: Array, subscript: Any, factors: Array) -> Array:
    return x.at[subscript].multiply(factors)


@_multiply_at.defjvp
def _multiply_at_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX has none where positions repeat. A factor's slope is the product of the others."""
    (x, subscript, factors), (of_x, _, of_factors) = primals, tangents
    is_zero = factors == 0
    nonzero = jnp.where(is_zero, 1, factors)
    zeros_there = jnp.zeros(x.shape, int).at[subscript].add(is_zero.astype(int))[subscript]
    others = _multiply_at(x, subscript, nonzero)[subscript] / nonzero
    slopes = jnp.where(zeros_there > is_zero, 0, others)
    tangent = of_x * _multiply_at(jnp.ones_like(x), subscript, factors)
    return _multiply_at(*primals), tangent.at[subscript].add(of_factors * slopes)


def _subscript(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in _MASKS for index in indices):
        raise CannotLower("a boolean index, which selects a number of values that depends on data")
    return tuple(slice(None) if index is None else index for index in indices)
