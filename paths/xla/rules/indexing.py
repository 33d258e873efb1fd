"""Ops that read or write at positions given by a tensor."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.rules.shapes import along
from crosspath.paths.xla.table import Array, CannotLower, rule


@rule("embedding")
def embedding(table: Array, ids: Array, *_: Any, **__: Any) -> Array:
    return jnp.take(table, ids, axis=0)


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
    *leading, last = indices
    if (
        last is not None
        and last.dtype == bool
        and values.size == 1
        and all(i is None for i in leading)
    ):
        mask = last.reshape(last.shape + (1,) * (x.ndim - len(leading) - last.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    place = x.at[_subscript(indices)]
    return place.add(values) if accumulate else place.set(values)


@rule("gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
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
        # Any of the scattered values is a neutral start for a maximum or a minimum.
        x = _scatter(x, dim, index, {"add": 0, "multiply": 1}.get(update, source), "set")
    result = _scatter(x, dim, index, source, update)
    if reduce != "mean":
        return result
    count = _scatter(jnp.full(x.shape, int(include_self)), dim, index, 1, "add").clip(1)
    return result // count if jnp.issubdtype(x.dtype, jnp.integer) else result / count


@rule("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Any = 1) -> Array:
    return x.at[along(x, dim, index)].add(source * alpha)


def _scatter(x: Array, dim: int, index: Array, source: Any, update: str) -> Array:
    if not index.size:
        return x
    target, index = jnp.atleast_1d(x, index)
    if isinstance(source, Array):
        source = lax.slice(jnp.atleast_1d(source), [0] * index.ndim, index.shape)
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = index
    return getattr(target.at[tuple(grid)], update)(jnp.asarray(source, x.dtype)).reshape(x.shape)


def _subscript(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (bool, jnp.uint8) for index in indices):
        raise CannotLower("a boolean index, which selects a number of values that depends on data")
    return tuple(slice(None) if index is None else index for index in indices)
