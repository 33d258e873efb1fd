"""Scaled dot-product attention: cuDNN's fused kernel where it applies, and plain ops elsewhere."""

import jax
import jax.numpy as jnp

from crosspath.base.errors import first_line
from crosspath.paths.xla.table import Array, CannotLower, OpContext, compute_dtype, rule

# On an H200, 4 queries a head on 2048 keys took cuDNN 44 µs, and 14 more to transpose the keys.
# With few keys too the kernels tie, but a call into cuDNN costs the host more.
_FEW_QUERIES = 16


@rule("scaled_dot_product_attention", takes_op=True)
def attention(
    op: OpContext,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if dropout_p:
        raise CannotLower("dropout inside attention")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key, value = (x.astype(op.dtype) for x in (query, key, value))
    if op.on_gpu:
        try:
            result = _fused(query, key, value, attn_mask, is_causal, scale)
        except (NotImplementedError, ValueError, RuntimeError) as error:
            op.remark(f"some attention is plain XLA, not cuDNN: {first_line(error).rstrip('.')}")
        else:
            op.remark("attention runs in cuDNN's fused kernel")
            return result
    return _plain(query, key, value, attn_mask, is_causal, scale, enable_gqa)


def has_cudnn_attention(capability: str | None) -> bool:
    """JAX does not check this while it traces. AMD's capability is a name, such as gfx942."""
    major = "8" if capability is None else capability.partition(".")[0]
    return major.isdigit() and int(major) >= 8


def _fused(q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float) -> Array:
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        raise NotImplementedError("cuDNN fuses only bfloat16 and float16")
    if not has_cudnn_attention(getattr(jax.devices()[0], "compute_capability", None)):
        raise NotImplementedError("it needs an NVIDIA GPU, Ampere or later")
    if q.shape[-2] <= _FEW_QUERIES:
        raise NotImplementedError("that is faster for a few queries")
    if q.ndim != 4 or (causal and q.shape[-2] != k.shape[-2]):
        raise NotImplementedError("it needs four dimensions, and a square causal mask")
    bias = None
    if mask is not None:
        allowed = mask if mask.dtype == bool else mask > -jnp.inf
        # Far enough down for softmax to give zero, and not so far that the kernel overflows.
        floor = -(2.0**14) if q.dtype == jnp.float16 else -(2.0**40)
        bias = jnp.where(mask, 0, floor) if mask.dtype == bool else jnp.maximum(mask, floor)
        leading = (1, 1, *mask.shape)[-4:-2] if mask.ndim > 1 else (1, 1)
        bias = jnp.broadcast_to(bias.astype(q.dtype), (*leading, q.shape[-2], k.shape[-2]))
    result = jax.nn.dot_product_attention(
        q.swapaxes(1, 2),
        k.swapaxes(1, 2),
        v.swapaxes(1, 2),
        bias=bias,
        scale=scale,
        is_causal=causal,
        implementation="cudnn",
    ).swapaxes(1, 2)
    return result if mask is None else jnp.where(allowed.any(-1, keepdims=True), result, 0)


def _plain(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float, grouped: bool
) -> Array:
    queries, keys, wide = q.shape[-2], k.shape[-2], compute_dtype(q.dtype)
    # A group of query heads is one longer sequence to its key head, so keys are never repeated.
    group = q.shape[-3] // k.shape[-3] if grouped else 1

    def by_key_head(x: Array) -> Array:
        return x.reshape(*x.shape[:-3], -1, group * queries, x.shape[-1]) if group > 1 else x

    def by_query_head(x: Array) -> Array:
        return x.reshape(*x.shape[:-3], -1, queries, x.shape[-1]) if group > 1 else x

    # Given a transpose of the keys, XLA would copy a whole cache to make it.
    products = jnp.einsum("...qd,...kd->...qk", by_key_head(q), k, preferred_element_type=wide)
    scores = by_query_head(products) * scale
    if causal:
        scores = jnp.where(jnp.tri(queries, keys, dtype=bool), scores, -jnp.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    weights = jax.nn.softmax(scores, axis=-1) if mask is None else _softmax_or_zeros(scores)
    return by_query_head(jnp.matmul(by_key_head(weights.astype(v.dtype)), v))


def _softmax_or_zeros(scores: Array) -> Array:
    """torch gives zeros, not NaN, for a query that may see no key. So does its gradient."""
    top = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    sees_nothing = jnp.isneginf(top)
    raised = jnp.exp(scores - jnp.where(sees_nothing, 0, top))
    return raised / jnp.where(sees_nothing, 1, raised.sum(-1, keepdims=True))
