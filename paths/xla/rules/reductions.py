"""Ops that combine or order values along dimensions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.table import Array, Casting, rule, upcast

Dims = int | Sequence[int] | None


def axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """To torch, no dimensions means all of them, and a scalar has a dimension 0."""
    if dim is None or not x.ndim:
        return None
    return (dim,) if isinstance(dim, int) else tuple(dim) or None


def _reduction(name: str, reduce: Callable[..., Array], casting: Casting) -> None:
    @rule(name, casting=casting)
    def lower(x: Array, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
        return reduce(x, axis=axes(x, dim), keepdims=keepdim)


for _name in ("sum", "mean", "prod"):
    _reduction(_name, getattr(jnp, _name), "compute")
for _name in ("amax", "amin", "max.default", "min.default"):
    _reduction(_name, getattr(jnp, _name.removesuffix(".default")), "as_is")


def _logical(
    reduce: Callable[..., Array], x: Array, dim: Any = None, keepdim: bool = False
) -> Array:
    """These two take an empty list of dimensions at its word."""
    is_none = isinstance(dim, Sequence) and not dim
    return reduce(x, axis=() if is_none else axes(x, dim), keepdims=keepdim)


rule("any")(partial(_logical, jnp.any))
rule("all")(partial(_logical, jnp.all))


@rule("argmax")
def argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmax(x, dim if x.ndim else None, keepdims=keepdim)


@rule("argmin")
def argmin(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmin(x, dim if x.ndim else None, keepdims=keepdim)


@rule("max.dim")
def max_with_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return _extreme(x, dim, keepdim, jnp.max, jnp.argmax), argmax(x, dim, keepdim)


@rule("min.dim")
def min_with_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return _extreme(x, dim, keepdim, jnp.min, jnp.argmin), argmin(x, dim, keepdim)


def _extreme(x: Array, dim: int, keepdim: bool, reduce: Any, find: Any) -> Array:
    """Among equal values, torch gives the whole gradient to the first, and JAX shares it out."""
    if not x.ndim:
        return x
    extreme = jax.custom_jvp(lambda x: reduce(x, dim, keepdims=True))
    extreme.defjvps(lambda of_x, _, x: jnp.take_along_axis(of_x, find(x, dim, keepdims=True), dim))
    return extreme(x) if keepdim else extreme(x).squeeze(dim)


@rule("var.correction", casting="compute")
def var(x: Array, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Array:
    over, correction = axes(x, dim), 1 if correction is None else correction
    count = x.size if over is None else math.prod(x.shape[axis] for axis in over)
    if isinstance(count, int) and count <= correction:  # torch then divides by zero
        return jnp.var(x, over, keepdims=keepdim) * jnp.inf
    return jnp.var(x, over, ddof=correction, keepdims=keepdim)


@rule("cumsum", casting="compute")
def cumsum(x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.cumsum(x, dim) if x.ndim else x


@rule("cumprod", casting="compute")
def cumprod(x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.cumprod(x, dim) if x.ndim else x


@rule("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(upcast(x), axes(x, dim))


@rule("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(upcast(x), axes(x, dim))


@rule("sort")
def sort(
    x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Array, Array]:
    if not x.ndim:
        return x, jnp.zeros((), int)
    order = jnp.argsort(x, dim, descending=descending, stable=True)
    return jnp.take_along_axis(x, order, dim), order


@rule("topk")
def topk(
    x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, ...]:
    if not x.ndim:
        return sort(x)
    if jnp.issubdtype(x.dtype, jnp.floating):  # XLA ranks a NaN by its sign, and 0/0 has one
        x = jnp.where(jnp.isnan(x), jnp.nan, x)
    if largest:
        return tuple(jnp.moveaxis(part, -1, dim) for part in lax.top_k(jnp.moveaxis(x, dim, -1), k))
    return tuple(lax.slice_in_dim(part, 0, k, axis=dim % x.ndim) for part in sort(x, dim))


@rule("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    ordered: Array,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if sorter is not None:
        ordered = jnp.take_along_axis(ordered, sorter, -1)
    if not jnp.size(values):
        return jnp.zeros(jnp.shape(values), int)
    search = partial(jnp.searchsorted, side="right" if right or side == "right" else "left")
    for _ in range(ordered.ndim - 1):
        search = jax.vmap(search)
    return search(ordered, values)


@rule("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Any, boundaries: Array, **options: Any) -> Array:
    return search_sorted(boundaries, values, **options)
