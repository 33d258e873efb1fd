"""What quantizing did, path by path."""

from collections.abc import Sequence

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.base.text import listing
from crosspath.records.checks import RAN
from crosspath.records.measurements import RunResult
from crosspath.reports.document import Block, Paragraph, Table
from crosspath.reports.formatting import MISSING, error, size, speed

_HEADER = ("path", "weights", "quantising error", "compiler error", "vs unquantised", "matmuls")


def beside_unquantised(rows: Sequence[RunResult]) -> list[Block]:
    quantized = [row for row in rows if row.quantize and row.status in RAN]
    if not quantized:
        return []
    before = next((row.weight_bytes for row in rows if not row.quantize), None)
    table = Table(_HEADER, [_cells(row) for row in quantized], "lrrrrw")
    sentences = [f"Unquantised, the weights take {size(before)}."]
    for upcast, why in (
        (True, "its weights are upcast again"),
        (False, "its low-precision kernels lose"),
    ):
        slower = [
            row.path
            for row in quantized
            if (ratio := _speedup(row)) and stats.verdict(ratio) == "slower"
            if row.low_precision_share is not None and (not row.low_precision_share) == upcast
        ]
        if slower:
            sentences.append(f"On {listing(slower)} the model is smaller and slower: {why}.")
    return [table, Paragraph(" ".join(sentences))]


def _speedup(row: RunResult) -> Interval | None:
    return row.speedup_by_quantizing if is_comparable(row) else None


def _cells(row: RunResult) -> list[str]:
    share = row.low_precision_share
    matmuls = f"{share:.0%} low-precision" if share else "upcast"
    return [
        row.path,
        size(row.weight_bytes),
        error(row.quantization_error),
        error(row.error),
        speed(_speedup(row)),
        MISSING if share is None else matmuls,
    ]
