"""Triton kernels for attention of a few queries: each block of keys by itself, then their sum."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from crosspath.paths.gpu_generations import is_hopper_or_newer

# The keys of one program take at most this much, and so do its values.
_BLOCK_BYTES = 32_768
# Triton's matmul takes no smaller side.
_LEAST_SIDE = 16
_BLOCKS_AT_ONCE = 32


def overlapping(operand: Tensor) -> dict[str, bool]:
    """Launch options. From Hopper on, a kernel may start early and wait for the one before."""
    if is_hopper_or_newer(operand.device):
        return {"OVERLAPS": True, "launch_pdl": True}
    return {"OVERLAPS": False}


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    tile_width = _side(width)
    tile_keys = min(_side(keys), _BLOCK_BYTES // (tile_width * key.element_size()))
    blocks, out = triton.cdiv(keys, tile_keys), query.new_empty(query.shape)
    log_sums = query.new_empty(batch, heads, queries, blocks, dtype=torch.float32)
    parts = log_sums.new_empty(*log_sums.shape, width) if blocks > 1 else out
    operands = query, key, value, mask.expand(batch, heads, queries, keys)
    _attend_to_block[blocks, heads, batch](
        *operands,
        *(each.stride() for each in operands),
        parts,
        log_sums,
        keys,
        width**-0.5 if scale is None else scale,
        GROUP=heads // key.shape[1],
        QUERIES=queries,
        WIDTH=width,
        TILE_QUERIES=_side(queries),
        TILE_KEYS=tile_keys,
        TILE_WIDTH=tile_width,
        num_warps=8,  # with 4, it spills registers
        **overlapping(query),
    )
    if blocks > 1:
        _add_blocks[(batch * heads * queries,)](
            parts, log_sums, out, blocks, width, _BLOCKS_AT_ONCE, tile_width
        )
    return out


def _side(size: int) -> int:
    return max(triton.next_power_of_2(size), _LEAST_SIDE)


@triton.jit
def _load_tile(pointer, strides, batch, head, rows, columns, is_wanted):
    start = pointer + batch * strides[0] + head * strides[1]
    places = rows[:, None] * strides[2] + columns[None, :] * strides[3]
    return tl.load(start + places, is_wanted, 0)


@triton.jit
def _attend_to_block(
    query,
    key,
    value,
    mask,
    query_strides,
    key_strides,
    value_strides,
    mask_strides,
    parts,
    log_sums,
    key_count,
    scale,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """A key that no query sees is not read, and a block of only such keys is not computed."""
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()
    block = tl.program_id(0).to(tl.int64)
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    rows, features = tl.arange(0, TILE_QUERIES), tl.arange(0, TILE_WIDTH)
    keys = block * TILE_KEYS + tl.arange(0, TILE_KEYS)
    is_row, is_feature = rows < QUERIES, (features < WIDTH)[None, :]
    in_mask = is_row[:, None] & (keys < key_count)[None, :]
    sees = _load_tile(mask, mask_strides, batch, head, rows, keys, in_mask) != 0
    is_seen = tl.max(sees.to(tl.int32), 0)
    part = tl.zeros((TILE_QUERIES, TILE_WIDTH), tl.float32)
    log_sum = tl.full((TILE_QUERIES,), float("-inf"), tl.float32)
    if tl.max(is_seen, 0) > 0:
        is_read = (is_seen > 0)[:, None] & is_feature
        in_query = is_row[:, None] & is_feature
        q = _load_tile(query, query_strides, batch, head, rows, features, in_query)
        k = _load_tile(key, key_strides, batch, head // GROUP, keys, features, is_read)
        v = _load_tile(value, value_strides, batch, head // GROUP, keys, features, is_read)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(sees, scores, float("-inf"))
        top = _finite(tl.max(scores, 1))
        weights = tl.exp(scores - top[:, None])
        total = tl.sum(weights, 1)
        part = tl.dot(weights.to(v.dtype), v, input_precision="ieee") / _nonzero(total)[:, None]
        log_sum = tl.where(total == 0, float("-inf"), top + tl.log(_nonzero(total)))
    places = ((batch * tl.num_programs(1) + head) * QUERIES + rows) * tl.num_programs(0) + block
    tl.store(log_sums + places, log_sum, is_row)
    at = parts + places[:, None] * WIDTH + features[None, :]
    tl.store(at, part.to(parts.dtype.element_ty), is_row[:, None] & is_feature)


@triton.jit
def _add_blocks(
    parts,
    log_sums,
    out,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_WIDTH)
    top, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    weighted = tl.zeros((TILE_WIDTH,), tl.float32)
    for first in range(0, BLOCKS, TILE_BLOCKS):
        blocks = first + tl.arange(0, TILE_BLOCKS)
        places = row * BLOCKS + blocks
        logs = tl.load(log_sums + places, blocks < BLOCKS, float("-inf"))
        is_read = (logs > float("-inf"))[:, None] & (features < WIDTH)[None, :]
        part = tl.load(parts + places[:, None] * WIDTH + features[None, :], is_read, 0)
        higher = tl.maximum(top, tl.max(logs, 0))
        faded, weights = tl.exp(top - _finite(higher)), tl.exp(logs - _finite(higher))
        weighted = weighted * faded + tl.sum(weights[:, None] * part, 0)
        top, total = higher, total * faded + tl.sum(weights, 0)
    result = (weighted / _nonzero(total)).to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + features, result, features < WIDTH)


@triton.jit
def _finite(top):
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _nonzero(total):
    """A query that sees no key gives zeros, as in torch."""
    return tl.where(total == 0, 1.0, total)
