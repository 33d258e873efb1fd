"""`--replace-kernels`: a further row, in which edited files stand in for generated kernels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from crosspath.base.errors import CrosspathError
from crosspath.records.case import Case, ModelTransforms
from crosspath.records.run import Run


def with_replaced_kernels(cases: Sequence[Case], folder: Path) -> list[Case]:
    files = tuple(str(file) for file in sorted(folder.absolute().glob("kernel_*.py")))
    if not files:
        raise CrosspathError(
            f"{folder} holds no kernel_*.py.",
            "`crosspath kernels MODEL --extract DIR` writes them.",
        )
    found = []
    for case in cases:
        found.append(case)
        if module := case.path.replacing_module:
            path, edited = replace(case.path, module=module), ModelTransforms(kernel_files=files)
            found.append(replace(case, path=path, transforms=edited, lists_kernels=False))
    if len(found) == len(cases):
        raise CrosspathError(
            "--replace-kernels has no path whose kernels it could replace.",
            "Add inductor to --paths.",
        )
    return found


def raise_if_refused(run: Run) -> Run:
    """A file that does not fit is bad input, and no finding on the path."""
    for row in run.results:
        if refused := row.notice("kernel-refused"):
            raise CrosspathError(row.reason, refused.figures["fix"])
    return run
