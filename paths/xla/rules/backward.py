"""The backward ops of core ATen, which a model reaches by taking a gradient in its `forward`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from crosspath.paths.xla.rules.layers import convolution
from crosspath.paths.xla.rules.pooling import adaptive_average_pool, average_pool
from crosspath.paths.xla.table import Array, rule, upcast


def _pulled_back(function: Callable[..., Array], upstream: Array, *operands: Array) -> Any:
    return jax.vjp(function, *operands)[1](upstream)


@rule("convolution_backward")
def convolution_backward(
    upstream: Array, x: Array, weight: Array, _bias_sizes: Any, *rest: Any
) -> list[Array | None]:
    *settings, wanted = rest
    found = _pulled_back(lambda x, w: convolution(x, w, None, *settings), upstream, x, weight)
    of_bias = upcast(upstream).sum((0, *range(2, upstream.ndim)))
    return [g if keep else None for g, keep in zip((*found, of_bias), wanted, strict=True)]


@rule("avg_pool2d_backward", casting="compute")
def average_pool_backward(upstream: Array, x: Array, *settings: Any) -> Array:
    return _pulled_back(lambda x: average_pool(x, upstream.shape[-2:], *settings), upstream, x)[0]


@rule("_adaptive_avg_pool2d_backward", casting="compute")
def adaptive_average_pool_backward(upstream: Array, x: Array) -> Array:
    return _pulled_back(lambda x: adaptive_average_pool(x, upstream.shape[-2:]), upstream, x)[0]


@rule("max_pool2d_with_indices_backward")
def max_pool_backward(upstream: Array, x: Array, *settings: Any) -> Array:
    indices, area = settings[-1], x.shape[-2] * x.shape[-1]
    planes = jnp.arange(x.size // area).reshape(*x.shape[:-2], 1, 1)
    total = upcast(jnp.zeros(x.size, x.dtype)).at[planes * area + indices].add(upstream)
    return total.reshape(x.shape)
