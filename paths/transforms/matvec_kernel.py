"""A Triton kernel for a linear layer on one row. Each program holds whole rows of the weight."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from crosspath.paths.transforms.decode_kernels import overlapping

_TILE_BYTES, _BYTES_A_WARP = 16_384, 4_096


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (rows, columns), out = weight.shape, x.new_empty(*x.shape[:-1], len(weight))
    tile_columns = triton.next_power_of_2(columns)
    row_bytes = tile_columns * weight.element_size()
    tile_rows = max(_TILE_BYTES // row_bytes, 1)
    _multiply[(triton.cdiv(rows, tile_rows),)](
        x.contiguous(),
        weight,
        None if bias is None else bias.expand(rows).contiguous(),
        out,
        ROWS=rows,
        COLUMNS=columns,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        num_warps=tile_rows * row_bytes // _BYTES_A_WARP,
        **overlapping(x),
    )
    return out


@triton.jit
def _multiply(
    x,
    weight,
    bias,
    out,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    if OVERLAPS:
        gdc_launch_dependents()
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    is_row, is_column = rows < ROWS, columns < COLUMNS
    places = weight + rows[:, None] * COLUMNS + columns
    held = tl.load(places, is_row[:, None] & is_column, 0, eviction_policy="evict_first")
    if OVERLAPS:
        gdc_wait()
    sums = tl.sum(held.to(tl.float32) * tl.load(x + columns, is_column, 0).to(tl.float32), 1)
    if bias is not None:
        sums += tl.load(bias + rows, is_row).to(tl.float32)
    tl.store(out + rows, sums.to(out.dtype.element_ty), is_row)
