"""Regressions as GitHub Actions annotations, which appear on the offending line."""

import os
from pathlib import Path

from crosspath.base.text import printable
from crosspath.records.run import Run

_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(run: Run) -> str:
    if "check" not in run.environment:
        return ""
    root = Path(run.environment["check"]["root"]).resolve()
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    lines = []
    for row in run.results:
        for change in (change for change in row.changes if change.regression):
            properties = {}
            # A break inside an installed package has no line in the repository.
            if change.file and change.line and (root / change.file).is_file():
                file = os.path.relpath(root / change.file, workspace)
                properties = {"file": file, "line": str(change.line)}
            properties["title"] = f"crosspath {change.kind} in {row.model}"
            listed = ",".join(f"{k}={v.translate(_IN_PROPERTY)}" for k, v in properties.items())
            lines.append(f"::error {listed}::{change.located().translate(_IN_MESSAGE)}")
    return "".join(f"{printable(line)}\n" for line in lines)
