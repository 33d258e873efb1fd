"""Ops that make a tensor from nothing: constants, ranges and random numbers."""

from typing import Any

import jax
import jax.numpy as jnp

from crosspath.paths.xla.table import Array, OpContext, compute_dtype, rule


@rule("full", "full_like", "fill.Scalar", takes_op=True)
def full(op: OpContext, _size: Any, value: Any, **_: Any) -> Array:
    return jnp.full(op.shape, value, op.dtype)


@rule("scalar_tensor", takes_op=True)
def scalar_tensor(op: OpContext, value: Any, **_: Any) -> Array:
    return jnp.full((), value, op.dtype)


@rule("empty", "empty_strided", "empty_permuted", "empty_like", takes_op=True)
def empty(op: OpContext, *_: Any, **__: Any) -> Array:
    return jnp.zeros(op.shape, op.dtype)


@rule("arange.start_step", takes_op=True)
def arange(op: OpContext, start: Any, _end: Any, step: Any = 1, **_: Any) -> Array:
    if op.dtype == jnp.int64:  # for this dtype alone, torch truncates before it steps
        start, step = int(start), int(step)
    whole = isinstance(start, int) and isinstance(step, int)
    return start + step * jnp.arange(op.shape[0], dtype=jnp.int64 if whole else jnp.float64)


@rule("rand", "rand_like", takes_op=True)
def rand(op: OpContext, *_: Any, **__: Any) -> Array:
    return jax.random.uniform(op.random_key(), op.shape, op.dtype)


@rule("uniform", takes_op=True)
def uniform(op: OpContext, _like: Array, low: float = 0, high: float = 1, **_: Any) -> Array:
    return jax.random.uniform(op.random_key(), op.shape, op.dtype, low, high)


@rule("randn", "randn_like", takes_op=True)
def randn(op: OpContext, *_: Any, **__: Any) -> Array:
    return jax.random.normal(op.random_key(), op.shape, op.dtype)


@rule("randint.low", takes_op=True)
def randint(op: OpContext, low: int, high: int, _size: Any, **_: Any) -> Array:
    return jax.random.randint(op.random_key(), op.shape, low, high)


@rule("randperm.default", takes_op=True)
def randperm(op: OpContext, count: int, **_: Any) -> Array:
    return jax.random.permutation(op.random_key(), count)


@rule("bernoulli.default", "bernoulli.p", takes_op=True)
def bernoulli(op: OpContext, x: Array, p: float | None = None, **_: Any) -> Array:
    return jax.random.uniform(op.random_key(), op.shape, jnp.float32) < (x if p is None else p)


@rule("native_dropout", takes_op=True)
def dropout(op: OpContext, x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = jax.random.uniform(op.random_key(), x.shape, compute_dtype(x.dtype)) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept
