"""Looking up rows of a table."""

import jax
import jax.numpy as jnp

from crosspath.paths.xla.table import Array, CannotLower, OpContext, rule, upcast


@rule("embedding")
def embedding(
    table: Array,
    ids: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    rows = jnp.take(table, ids, axis=0)
    if scale_grad_by_freq:
        uses = jnp.zeros(len(table), rows.dtype).at[ids].add(1)
        rows = _with_gradient_times(rows, 1 / uses[ids][..., None])
    if padding_idx >= 0:
        rows = _with_gradient_times(rows, (ids != padding_idx)[..., None].astype(rows.dtype))
    return rows


@rule("_embedding_bag", "_embedding_bag_forward_only", takes_op=True)
def embedding_bag(
    op: OpContext,
    table: Array,
    ids: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array | None, ...]:
    if any(op.used_results):
        raise CannotLower("the results that torch keeps for its backward kernel")
    how, count = ("sum", "mean", "max")[mode], op.shape[0]
    rows = upcast(embedding(table, ids, scale_grad_by_freq=scale_grad_by_freq))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), side="right") - 1
    bags = jnp.where(ids == padding_idx, count, bags)  # an update past the end is dropped
    sizes = jnp.zeros((count, 1), rows.dtype).at[bags].add(1)
    if how == "max":
        largest = jnp.full(op.shape, -jnp.inf, rows.dtype).at[bags].max(rows)
        return jnp.where(sizes > 0, largest, 0), None, None, None
    total = jnp.zeros(op.shape, rows.dtype).at[bags].add(rows)
    return total / sizes.clip(1) if how == "mean" else total, None, None, None


@jax.custom_jvp
def _with_gradient_times(x: Array, _factor: Array) -> Array:
    return x


_with_gradient_times.defjvps(lambda tangent, _result, _x, factor: tangent * factor, None)
