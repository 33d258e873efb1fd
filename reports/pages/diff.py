"""The report of `diff`, short enough for a comment on a pull request."""

from collections.abc import Iterator, Sequence

from crosspath.analysis import comparability
from crosspath.base.text import plural
from crosspath.commands.diff.records import Difference, DiffResult
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.reports.document import (
    Block,
    ByFormat,
    Code,
    Folded,
    Heading,
    Paragraph,
    Table,
    Verdict,
)
from crosspath.reports.formatting import MISSING

_HEADER = ("model", "path", "status", "latency ms", "change", "kernels", "breaks", "compiles")
# These keep a comment within GitHub's 65,536 characters.
_MOST_ROWS, _MOST_CHANGES, _MOST_DIFFS = 60, 30, 5
_DIFF_LINES, _LINE_WIDTH = 30, 160
_MOST_IN_VERDICT = 5


def page(run: Run) -> list[Block]:
    rows: list[DiffResult] = run.results
    changes = [(_name(row, rows), change) for row in rows for change in row.changes]
    others = [f"{name}: {c.located()}" for name, c in changes if not c.regression]
    opening = Verdict(formatting.capitalised(_verdict(run)), run.passed, "", first_regressions(run))
    blocks = [ByFormat([opening], [Heading(f"crosspath diff: {_verdict(run)}")]), *_table(rows)]
    for title, said in (("Regressions:", _regressions(run)), ("Other changes:", others)):
        blocks += _listed(title, said)
    coded = [(name, change) for name, change in changes if change.code_diff]
    blocks += [_code(name, change) for name, change in coded[:_MOST_DIFFS]]
    if coded[_MOST_DIFFS:]:
        blocks.append(Paragraph(f"--format json has all {len(coded)} diffs of code."))
    remarks = formatting.remarks(rows, _remarks, lambda row: _name(row, rows))
    cautions = [*run.environment.get("warnings", ()), *remarks.items]
    blocks += _listed("Bear in mind:", cautions)
    return [*blocks, Paragraph(" ".join(_side(run, side) for side in ("before", "after")))]


def first_regressions(run: Run) -> list[str]:
    """What stands under the verdict. It serves `check` too."""
    return _regressions(run)[:_MOST_IN_VERDICT]


def _regressions(run: Run) -> list[str]:
    rows = run.results
    return [f"{_name(r, rows)}: {c.located()}" for r in rows for c in r.changes if c.regression]


def _verdict(run: Run) -> str:
    changes = [change for row in run.results for change in row.changes]
    worse = sum(change.regression for change in changes)
    if not changes:
        is_unclear = any(row.unclear for row in run.results)
        return "no change found, but latency is unclear" if is_unclear else "nothing changed"
    others = len(changes) - worse
    found = plural(worse, "regression") if worse else "no regression"
    return f"{found}, {plural(others, 'other change')}" if others else found


def _name(row: DiffResult, rows: Sequence[DiffResult]) -> str:
    several_models = any(other.model != row.model for other in rows)
    return f"{row.model}, {_path(row, rows)}" if several_models else _path(row, rows)


def _path(row: DiffResult, rows: Sequence[DiffResult]) -> str:
    device = f" on {row.device}" if any(other.device != row.device for other in rows) else ""
    is_mixed = len({getattr(other, "command", None) for other in rows}) > 1
    command = f" ({row.command})" if is_mixed and row.path != row.command else ""
    return row.path + device + command


def _table(rows: Sequence[DiffResult]) -> list[Block]:
    listed = rows
    if len(rows) > _MOST_ROWS:
        listed = sorted(rows, key=lambda row: (row.passed, not row.changes))[:_MOST_ROWS]
    cells = [[row.model, _path(row, rows), *_cells(row)] for row in listed]
    more = f"{len(rows) - len(listed)} more rows are in --format json." if rows[_MOST_ROWS:] else ""
    return [formatting.without_empty_columns(Table(_HEADER, cells, "wllrrrrr")), Paragraph(more)]


def _cells(row: DiffResult) -> list[str]:
    before, after = (formatting.significant(i.median) if i else None for i in row.latencies_ms)
    counts = (row.kernel_counts, row.break_counts, row.compile_counts)
    latency = f"{before} → {after}" if before and after else _step(before, after)
    return [_step(*row.statuses), latency, _change(row), *(_step(*pair) for pair in counts)]


def _step(before: object, after: object) -> str:
    old, new = (MISSING if value is None else str(value) for value in (before, after))
    return old if old == new else f"{old} → {new}"


def _change(row: DiffResult) -> str:
    before, after = row.latencies_ms
    if not (before and after):
        return MISSING
    if row.slowdown is None:
        return f"{after.median / before.median - 1:+.0%}, not judged"
    if any(change.kind in ("slower", "faster") for change in row.changes):
        return f"{row.slowdown.median - 1:+.0%}"
    return "unclear" if row.unclear else "noise"


def _remarks(row: DiffResult) -> Iterator[str]:
    yield from row.warnings
    yield from row.notes
    if row.unclear:
        yield row.unclear
    if "slowdown" in row.missing:
        yield f"latency is shown but not judged: {row.missing['slowdown']}"
    if "drift" in row.missing:
        yield f"the machine's drift is not allowed for: {row.missing['drift']}"


def _listed(title: str, items: Sequence[str]) -> list[Block]:
    cut = [formatting.truncated(item, 2 * _LINE_WIDTH) for item in items]
    bullets = formatting.first_of(cut, _MOST_CHANGES, "and {} more, in --format json")
    return [Paragraph(title), bullets] if items else []


def _code(name: str, change: Difference) -> Folded:
    lines = (change.code_diff or "").split("\n")
    shown = [formatting.truncated(line, _LINE_WIDTH) for line in lines[:_DIFF_LINES]]
    if len(lines) > _DIFF_LINES:
        shown.append(f"@@ {plural(len(lines) - _DIFF_LINES, 'more line')}")
    summary = formatting.truncated(f"Code on {name}: {change.located()}", _LINE_WIDTH)
    return Folded(summary, [Code("\n".join(shown), "diff")])


def _side(run: Run, side: str) -> str:
    environment = run.environment.get(side, {})
    devices = environment.get("settings", {}).get("devices") or ["cpu"]
    used = ", ".join(dict.fromkeys(comparability.hardware_name(environment, d) for d in devices))
    torch = environment.get("versions", {}).get("torch", "?")
    commit = f" ({environment['commit'][:7]})" if "commit" in environment else ""
    origin = f", {environment['origin']}{commit}" if "origin" in environment else ""
    started = environment.get("started", "undated")
    return f"{side.capitalize()}{origin}: {used}, torch {torch}, {started}."
