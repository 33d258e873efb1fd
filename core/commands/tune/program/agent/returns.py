"""What a program's outermost models return: kept in one run, and compared in the others."""

import pickle
from pathlib import Path
from typing import Any

import numpy
from torch import Tensor

from crosspath.commands.tune.program.records import ProgramReport
from crosspath.models.workload.tree import holders, leaves
from crosspath.models.workload.workload import Outcome, to_outcome
from crosspath.verify.judge import Expected, Tolerance, judge, overall, worst_error

_MOST_RETURNS, _MOST_BYTES = 10_000, 512 * 10**6


def difference(
    got: Outcome, original: Outcome, tolerance: float
) -> tuple[str | None, float | None]:
    """How they differ beyond the tolerance, if they do, and the error."""
    checks = judge(got, Expected(original, original), Tolerance("float32", tolerance), 1)
    status, reason = overall(checks)
    return reason if status == "wrong" else None, worst_error(checks)


class Returns:
    def __init__(self, file: str, tolerance: float | None) -> None:
        """With no tolerance, it fills the file."""
        self._file, self._tolerance = Path(file), tolerance
        self._outcomes: list[Outcome] = []
        self._bytes = 0

    def add(self, result: Any) -> None:
        if len(self._outcomes) >= _MOST_RETURNS or self._bytes >= _MOST_BYTES:
            return
        named = list(leaves(result, "the result"))
        images = [each for each in holders(result) if hasattr(each, "__array_interface__")]
        named += [(f"image {n}", numpy.asarray(image)) for n, image in enumerate(images, 1)]
        outcome = to_outcome([(name, _comparable(leaf)) for name, leaf in named])
        self._bytes += sum(x.nbytes for x in outcome.values() if isinstance(x, Tensor))
        self._outcomes.append(outcome)

    def finish(self, report: ProgramReport) -> None:
        report.returns = len(self._outcomes)
        if self._tolerance is None:
            self._file.write_bytes(pickle.dumps(self._outcomes))
            return
        originals = pickle.loads(self._file.read_bytes())
        if len(originals) != len(self._outcomes):
            report.differing["count"] = f"there are {report.returns}, and not {len(originals)}"
        for number, pair in enumerate(zip(self._outcomes, originals, strict=False), 1):
            why, error = difference(*pair, self._tolerance)
            if why:
                report.differing[str(number)] = why
            elif error is not None:
                report.error = max(error, report.error or 0.0)


def _comparable(leaf: Any) -> Any:
    """Pixels are rounded floats, and so need not match exactly as other integers do."""
    if not isinstance(leaf, numpy.ndarray):
        return leaf
    if leaf.dtype.kind not in "biufc":
        return repr(leaf.tolist())
    return leaf.astype(numpy.float32) if leaf.dtype == numpy.uint8 and leaf.ndim > 1 else leaf
