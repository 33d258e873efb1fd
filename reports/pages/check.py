"""The report of `check`."""

import os
from functools import partial
from pathlib import Path

from crosspath.base.text import plural, printable
from crosspath.commands.check.records import CheckResult
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.reports.document import Block, Bullets, ByFormat, Heading, Table, Verdict
from crosspath.reports.formatting import MISSING, without_empty_columns
from crosspath.reports.pages.breaks import recompiles, workload
from crosspath.reports.pages.diff import first_regressions

_HEADER = ("model", "result", "breaks", "graphs", "compiles", "exports", "kernels")
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def page(run: Run) -> list[Block]:
    about = run.environment.get("check", {})
    several_devices = len({row.device for row in run.results}) > 1
    named = [(f"{r.model} on {r.device}" if several_devices else r.model, r) for r in run.results]
    cells = [[name, *_cells(row)] for name, row in named]
    changes = [f"{name}: {change.located()}" for name, row in named for change in row.changes]
    changes += [f"{key}: in the baseline, but not checked" for key in about.get("stale", ())]
    return [
        without_empty_columns(Table(_HEADER, cells, "wlrrrrr"), always=4),
        *(block for name, row in named for block in _why_it_recompiles(name, row)),
        Bullets(changes),
        Verdict(verdict(run), run.passed, warnings=first_regressions(run)),
        ByFormat(formatting.panels(run, "breaks", partial(workload, has_verdict=False))),
    ]


def _why_it_recompiles(name: str, row: CheckResult) -> list[Block]:
    if not row.trace.recompiles:
        return []
    return [Heading(f"Why {name} recompiles"), *recompiles(row.trace.recompiles)]


def _cells(row: CheckResult) -> list[str]:
    breaks = None if row.trace.breaks is None else len(row.trace.breaks)
    exports = {True: "yes", False: "no", None: None}[row.counts.exports]
    counts = (breaks, row.trace.graphs, row.counts.compiles, exports, row.counts.kernel_count)
    return ["pass" if row.passed else "FAIL", *(MISSING if c is None else str(c) for c in counts)]


def verdict(run: Run) -> str:
    about = run.environment.get("check", {})
    baseline, updated = about.get("baseline", "the baseline"), about.get("updated", False)
    update_with = about.get("update_with", "crosspath check --update")
    failed = sum(not row.passed for row in run.results)
    if not run.complete:
        return "This check was stopped before it finished."
    if run.command == "watch" and failed:
        is_judged = all(c.kind != "untraceable" for row in run.results for c in row.changes)
        accept = f" If a change is intended, accept it with `{update_with}`." if is_judged else ""
        return (
            f"{baseline} was not updated." if updated else f"It failed against {baseline}.{accept}"
        )
    if updated:
        return f"Updated {baseline}" + (f", but for {plural(failed, 'model')}." if failed else ".")
    if failed:
        return (
            f"{failed} of {plural(len(run.results), 'model')} failed against {baseline}. "
            f"If a change is intended, accept it with `{update_with}`."
        )
    improved = any(row.changes for row in run.results)
    return f"No regression against {baseline}." + (
        f" Run `{update_with}` to lock the improvement in." if improved else ""
    )


def annotations(run: Run) -> str:
    """Regressions for GitHub Actions, which shows each on its line."""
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
