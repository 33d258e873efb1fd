"""What quantising did, path by path."""

from collections.abc import Sequence

from crosspath.base import stats
from crosspath.base.records import RAN, Interval, RunResult
from crosspath.base.text import listing
from crosspath.reports import figures
from crosspath.reports.document import Block, Paragraph, Table
from crosspath.reports.figures import MISSING

_HEADER = ("path", "weights", "quantising error", "compiler error", "vs unquantised", "matmuls")


def beside_unquantised(rows: Sequence[RunResult]) -> list[Block]:
    quantised = [row for row in rows if row.quantize and row.status in RAN]
    if not quantised:
        return []
    before = next((row.weight_bytes for row in rows if not row.quantize), None)
    table = Table(_HEADER, [_cells(row) for row in quantised], "lrrrrw")
    sentences = [f"Unquantised, the weights take {figures.size(before)}."]
    for upcast, why in (
        (True, "its weights are upcast again"),
        (False, "its low-precision kernels lose"),
    ):
        slower = [
            row.path
            for row in quantised
            if (ratio := _speedup(row)) and stats.verdict(ratio) == "slower"
            if row.low_precision_share is not None and (not row.low_precision_share) == upcast
        ]
        if slower:
            sentences.append(f"On {listing(slower)} the model is smaller and slower: {why}.")
    return [table, Paragraph(" ".join(sentences))]


def _speedup(row: RunResult) -> Interval | None:
    return row.speedup_by_quantizing if figures.is_comparable(row) else None


def _cells(row: RunResult) -> list[str]:
    share = row.low_precision_share
    matmuls = f"{share:.0%} low-precision" if share else "upcast"
    return [
        row.path,
        figures.size(row.weight_bytes),
        figures.error(row.quantization_error),
        figures.error(row.error),
        figures.speed(_speedup(row)),
        MISSING if share is None else matmuls,
    ]
