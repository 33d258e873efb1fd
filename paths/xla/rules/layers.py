"""Matrix products, convolutions, norms and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy
from jax import lax

from crosspath.paths.xla.table import Array, CannotLower, Op, rule, widened

Ints = Sequence[int]

rule("mm.default", "bmm.default", casting="result")(jnp.matmul)


@rule("linear", casting="result")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.tensordot(x, weight, (-1, -1))
    return product if bias is None else product + bias


@rule("addmm.default", casting="result")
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
    stride, padding, dilation = (_each(values, rank) for values in (stride, padding, dilation))
    edges, spread = [(p, p) for p in padding], [1] * rank
    if transposed:  # a convolution over the spread-out input, with the kernel mirrored
        kernel = weight.shape[2:]
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, x.ndim)))
        reach = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
        edges = [(r, r + more) for r, more in zip(reach, _each(output_padding, rank), strict=True)]
        stride, spread = spread, stride
    result = lax.conv_general_dilated(x, weight, stride, edges, spread, dilation, None, groups)
    return result if bias is None else result + _per_channel(bias, result)


@rule("rms_norm", takes_op=True)
def rms_norm(
    op: Op, x: Array, shape: Ints, weight: Array | None = None, eps: float | None = None
) -> Array:
    wide = widened(x)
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
    _channels: int,
    _area: int,
    groups: int,
    eps: float,
) -> tuple[Array, ...]:
    normal, mean, scale = _standardise(x.reshape(batch, groups, -1), (2,), eps)
    result = _affine(normal.reshape(x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return result, mean[..., 0], scale[..., 0]


@rule("_native_batch_norm_legit_no_training")
def batch_norm_from_running(
    x: Array, weight: Any, bias: Any, mean: Array, variance: Array, _momentum: float, eps: float
) -> tuple[Array | None, ...]:
    scale = lax.rsqrt(widened(variance) + eps)
    normal = (widened(x) - _per_channel(mean, x)) * _per_channel(scale, x)
    return _affine(normal, _per_channel(weight, x), _per_channel(bias, x)), None, None


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_from_batch(
    x: Array, weight: Any, bias: Any, _training: bool, _momentum: float, eps: float
) -> tuple[Array, ...]:
    normal, mean, scale = _standardise(x, (0, *range(2, x.ndim)), eps)
    result = _affine(normal, _per_channel(weight, x), _per_channel(bias, x))
    return result, mean.reshape(-1), scale.reshape(-1)


@rule("_native_batch_norm_legit_functional")
def batch_norm_updating(
    x: Array,
    weight: Any,
    bias: Any,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array | None, ...]:
    if not training:
        return *batch_norm_from_running(x, weight, bias, mean, variance, 0, eps), mean, variance
    result, batch_mean, scale = batch_norm_from_batch(x, weight, bias, True, 0, eps)
    batch_variance = widened(x).var((0, *range(2, x.ndim)), ddof=1)
    mean = (1 - momentum) * widened(mean) + momentum * batch_mean
    variance = (1 - momentum) * widened(variance) + momentum * batch_variance
    return result, batch_mean, scale, mean, variance


def _max_pool(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices", takes_op=True)
    def lower(
        op: Op,
        x: Array,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Array, None]:
        if 1 in op.used_results:
            raise CannotLower("return_indices=True")
        window = _Window(op, x, rank, kernel, stride, padding, dilation)
        lowest = -math.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
        return window.reduce(x, lowest, lax.max), None


def _average_pool(rank: int) -> None:
    @rule(f"avg_pool{rank}d", casting="compute", takes_op=True)
    def lower(
        op: Op,
        x: Array,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Array:
        window = _Window(op, x, rank, kernel, stride, padding, (1,))
        divisor = divisor_override or window.counts(count_include_pad).astype(x.dtype)
        return window.reduce(x, 0, lax.add) / divisor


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


class _Window:
    """A pooling window over the last `rank` dimensions, padded to give torch's output size."""

    def __init__(
        self, op: Op, x: Array, rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints
    ) -> None:
        given = (kernel, stride or kernel, padding, dilation)
        self._kernel, self._stride, self._padding, self._dilation = (
            numpy.array(_each(values, rank)) for values in given
        )
        self._before, self._after = numpy.array(x.shape[-rank:]), numpy.array(op.shape[-rank:])
        self._leading = x.ndim - rank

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

    def counts(self, include_padding: bool) -> numpy.ndarray:
        """How many values each window averages."""
        counts = numpy.ones(())
        for axis, size in enumerate(self._before):
            edge = self._padding[axis] if include_padding else 0
            starts = numpy.arange(self._after[axis]) * self._stride[axis] - self._padding[axis]
            covered = (starts + self._kernel[axis]).clip(max=size + edge) - starts.clip(min=-edge)
            counts = numpy.multiply.outer(counts, covered)
        return counts


def _each(values: Ints, rank: int) -> list[int]:
    return list(values) * rank if len(values) == 1 else list(values)


def _per_channel(values: Any, like: Array) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (like.ndim - 2))


def _standardise(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    wide = widened(x)
    mean = wide.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(wide - mean).mean(axes, keepdims=True) + eps)
    return (wide - mean) * scale, mean, scale


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
