"""`--replace-kernels`: a further row, in which edited files stand in for generated kernels."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from crosspath.base.errors import CrosspathError
from crosspath.engine.flags import Flag
from crosspath.records.case import Case
from crosspath.records.path_info import PathInfo
from crosspath.records.run import Run

REPLACED = "replaced"
ReplaceKernels = Annotated[
    str | os.PathLike[str] | None,
    Flag("Add a row with these edited files of `kernels --extract`.", "DIR", Path),
]


def kernel_files(folder: str | os.PathLike[str], paths: Iterable[PathInfo]) -> tuple[str, ...]:
    files = tuple(str(file) for file in sorted(Path(folder).absolute().glob("kernel_*.py")))
    if not files:
        raise CrosspathError(
            f"{folder} holds no kernel_*.py.",
            "`crosspath kernels MODEL --extract DIR` writes them.",
        )
    if not any(path.replacing_module for path in paths):
        raise CrosspathError(
            "--replace-kernels has no path whose kernels it could replace.",
            "Add inductor to --paths.",
        )
    return files


def with_kernels(case: Case, files: tuple[str, ...]) -> Case:
    """The case as it is, if there are no files or its path takes none."""
    if not (files and (module := case.path.replacing_module)):
        return case
    changes = tuple(dict.fromkeys([REPLACED, *case.path.changes]))
    path = replace(case.path, module=module, changes=changes)
    transforms = replace(case.transforms, kernel_files=files)
    return replace(case, path=path, transforms=transforms, lists_kernels=False, varies_inputs=True)


def with_replaced_kernels(cases: Sequence[Case], folder: Path) -> list[Case]:
    files = kernel_files(folder, (case.path for case in cases))
    alike = [replace(case, varies_inputs=True) for case in cases]
    return list(dict.fromkeys(each for case in alike for each in (case, with_kernels(case, files))))


def raise_if_refused(run: Run) -> Run:
    """A file that does not fit is bad input, and no finding on the path."""
    for row in run.results:
        if refused := row.notice("kernel-refused"):
            raise CrosspathError(row.reason, refused.figures["fix"])
    return run
