"""Records rendered for a person or a program. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from crosspath.base.errors import CrosspathError, one_of
from crosspath.commands import COMMANDS
from crosspath.records.kernels import STAGES
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.reports import across_runs, csv_lines, document
from crosspath.reports.pages import code as code_page
from crosspath.reports.pages.fusion import SIDES
from crosspath.reports.verdict import verdicts
from crosspath.storage.runs import Source, load_all, to_json

FORMATS = ("table", "markdown", "csv", "json", "html")


def check_format(name: str) -> str:
    return one_of(FORMATS, name, "format")


@dataclass(frozen=True)
class View:
    """Which part of a run's kernels to show: the flags of the same names."""

    show: str | None = None
    stage: str | None = None
    by: str = "line"
    colour: bool = False

    def __post_init__(self) -> None:
        one_of(STAGES, "source" if self.stage is None else self.stage, "stage")
        if self.by not in SIDES:
            raise CrosspathError(f"--by is {self.by!r}.", f"Give {' or '.join(SIDES)}.")


def render(runs: Sequence[Run], format: str, view: View | None = None) -> str:
    view = view or View()
    wanted = view.show or (view.stage and "all")
    if wanted:
        runs = [code_page.narrowed(run, wanted) for run in runs]
    runs = _with_verdicts(runs)
    joined = across_runs.join_shards(runs)
    sides = [] if wanted else across_runs.columns(joined)
    if check_format(format) == "csv":
        return csv_lines.to_csv(joined, across_runs.labels(sides))
    if format == "json":
        return _to_json(runs, across_runs.warnings(sides))
    if format == "html" and not wanted:
        from crosspath.reports import web

        return web.report(joined, sides, view.by)
    pages = [block for run in joined for block in _page(run, view, wanted)]
    return render_blocks([*across_runs.page(sides), *pages], format, view.colour)


def _with_verdicts(runs: Sequence[Run]) -> list[Run]:
    """A run alone keeps what it stored, which may draw on runs that are not here."""
    keeps = len(runs) == 1 and runs[0].verdicts
    return list(runs) if keeps else [replace(run, verdicts=verdicts(run, runs)) for run in runs]


def render_blocks(blocks: Sequence[document.Block], format: str, colour: bool = False) -> str:
    if format == "html":
        from crosspath.reports import web

        return web.plain_page(blocks)
    return document.to_text(blocks, colour) if format == "table" else document.to_markdown(blocks)


def render_run(run: Run, format: str) -> str:
    if format != "notebook":
        return render([run], format)
    from crosspath.reports import web

    return web.fragment(_page(_with_verdicts([run])[0], View(), None))


def _to_json(runs: Sequence[Run], warnings: list[str]) -> str:
    if len(runs) == 1:
        return to_json(runs[0])
    return f"[{','.join(to_json(run, across_runs=warnings) for run in runs)}]\n"


def _page(run: Run, view: View, wanted: str | None) -> list[document.Block]:
    page = COMMANDS[run.command]
    if wanted and all(isinstance(row, RunResult) for row in run.results):
        return code_page.page(run, wanted, view.stage or "source")
    return page.blocks(run, view.by) if page.has_sides else page.blocks(run)


def report(
    *runs: Source,
    format: str = "table",
    show: str | int | None = None,
    stage: str | None = None,
    by: str = "line",
) -> str:
    """Renders runs, given as records or as the paths where they are stored.

    `show`, `stage` and `by` are the flags of `kernels` and `fusion`.
    """
    view = View(None if show is None else str(show), stage, by)
    return render([run for source in runs for run in load_all(source)], format, view)
