"""Matmuls, convolutions and norms."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.table import Array, OpContext, rule, upcast

Ints = Sequence[int]

rule("mm.default", "bmm.default", casting="result")(jnp.matmul)


@rule("linear", casting="result")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.tensordot(x, weight, (-1, -1))
    return product if bias is None else product + bias


@rule("addmm.default", "addmv.default", casting="result")
def addmm(bias: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@rule("convolution", casting="result")
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    rank = x.ndim - 2
    stride, padding, dilation = (each(values, rank) for values in (stride, padding, dilation))
    edges, spread = [(p, p) for p in padding], [1] * rank
    if transposed:  # a convolution over the spread-out input, with the kernel mirrored
        kernel = weight.shape[2:]
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, x.ndim)))
        reach = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
        edges = [(r, r + more) for r, more in zip(reach, each(output_padding, rank), strict=True)]
        stride, spread = spread, stride
    result = lax.conv_general_dilated(x, weight, stride, edges, spread, dilation, None, groups)
    return result if bias is None else result + _per_channel(bias, result)


@rule("rms_norm")
def rms_norm(x: Array, shape: Ints, weight: Array | None = None, eps: float | None = None) -> Array:
    wide = upcast(x)
    eps = float(jnp.finfo(wide.dtype).eps) if eps is None else eps
    mean_square = jnp.square(wide).mean(tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(wide * lax.rsqrt(mean_square + eps), weight, None)


@rule("native_layer_norm")
def layer_norm(
    x: Array, shape: Ints, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, ...]:
    normal, mean, scale = _standardise(x, tuple(range(-len(shape), 0)), eps)
    return _affine(normal, weight, bias), mean, scale


@rule("native_group_norm")
def group_norm(
    x: Array,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Array, ...]:
    normal, mean, scale = _standardise(
        x.reshape(batch, groups, channels // groups * area), (2,), eps
    )
    result = _affine(normal.reshape(x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return result, mean[..., 0], scale[..., 0]


@rule("_native_batch_norm_legit_no_training", takes_op=True)
def batch_norm_from_running(
    op: OpContext,
    x: Array,
    weight: Any,
    bias: Any,
    mean: Array,
    variance: Array,
    _momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    scale = lax.rsqrt(upcast(variance) + eps)
    normal = (upcast(x) - _per_channel(mean, x)) * _per_channel(scale, x)
    result = _affine(normal, _per_channel(weight, x), _per_channel(bias, x))
    (saved,) = op.shapes[1]  # on the CPU, torch saves no statistics here
    return result, mean[:saved], scale[:saved]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_from_batch(
    x: Array, weight: Any, bias: Any, _training: bool, _momentum: float, eps: float
) -> tuple[Array, ...]:
    normal, mean, scale = _standardise(x, (0, *range(2, x.ndim)), eps)
    result = _affine(normal, _per_channel(weight, x), _per_channel(bias, x))
    return result, mean.reshape(-1), scale.reshape(-1)


@rule("_native_batch_norm_legit_functional", takes_op=True)
def batch_norm_updating(
    op: OpContext,
    x: Array,
    weight: Any,
    bias: Any,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    if not training:
        return *batch_norm_from_running(op, x, weight, bias, mean, variance, 0, eps), mean, variance
    result, batch_mean, scale = batch_norm_from_batch(x, weight, bias, True, 0, eps)
    batch_variance = upcast(x).var((0, *range(2, x.ndim)), ddof=1)
    mean = (1 - momentum) * upcast(mean) + momentum * batch_mean
    variance = (1 - momentum) * upcast(variance) + momentum * batch_variance
    return result, batch_mean, scale, mean, variance


def each(values: Ints, rank: int) -> list[int]:
    """One value stands for every dimension."""
    return list(values) * rank if len(values) == 1 else list(values)


def _per_channel(values: Any, like: Array) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (like.ndim - 2))


def _standardise(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    wide = upcast(x)
    mean = wide.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(wide - mean).mean(axes, keepdims=True) + eps)
    return (wide - mean) * scale, mean, scale


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
