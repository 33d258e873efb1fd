"""Which sections a report has, and what goes in each."""

from collections.abc import Iterator, Sequence
from typing import Any

from crosspath.base.records import Run, RunResult
from crosspath.base.text import plural
from crosspath.reports import (
    across_runs,
    breaks_page,
    check_page,
    diff_page,
    figures,
    fusion_page,
    kernels_page,
    likeness,
    portability_page,
    run_page,
    shapes_page,
)
from crosspath.reports import kernel_words as words
from crosspath.reports.document import Bullets, Folded, Paragraph
from crosspath.reports.pages import PAGES
from crosspath.reports.web import break_sites, charts, summaries, timeline
from crosspath.reports.web.fusion import fusion_map
from crosspath.reports.web.layout import Answers, Panel, Section, Verdict, Workload

_WITH_KERNELS = ("run", "kernels", "fusion")
_MOST_REGRESSIONS = 5
# Any other command's page is a section as it is.
_LAID_OUT = (*_WITH_KERNELS, "diff", "shapes", "breaks", "portability")


class Contents:
    def __init__(self, runs: Sequence[Run], sides: Sequence[across_runs.Column], by: str) -> None:
        self.runs, self.sides, self.by = runs, sides, by
        self.workloads = [
            Workload(run, title, rows, self._letters(run, rows[0].device) + _machine(run, rows[0]))
            for run in runs
            for title, rows in figures.by_workload(run.results).items()
        ]
        self.listed = self._of(*_WITH_KERNELS)
        self.timed = [w for w in self.listed if not w.rows[0].generated_only]
        # A path keeps its colour and mark in every chart.
        charted = (*self.listed, *self._of("shapes"))
        self.series = list(dict.fromkeys(row.path for w in charted for row in w.rows))

    def sections(self) -> list[Section]:
        found = [
            Section(key, title, list(panels))
            for key, title, panels in (
                ("verdict", "Verdict", self._verdicts()),
                ("diff", "Changes", self._whole("diff")),
                ("timeline", "Timeline", timeline.panels(self.runs)),
                *(
                    (name, name.capitalize(), self._whole(name))
                    for name in PAGES
                    if name not in _LAID_OUT
                ),
                ("latency", "Latency", self._latency()),
                ("compile", "Compile time", self._compile_time()),
                ("fusion", "Fusion map", self._fusion()),
                ("roofline", "Roofline", self._roofline()),
                ("shapes", "Shapes", self._shapes()),
                ("breaks", "Graph breaks", self._breaks()),
                ("portability", "Portability", self._portability()),
                ("environment", "Environment", self._environment()),
            )
        ]
        return [section for section in found if section.panels]

    def _letters(self, run: Run, device: str | None = None) -> str:
        """A run that timed nothing has those of the runs that were made on its machine."""
        sides = [side for side in self.sides if device in (None, side.device)]
        alike = [
            side
            for side in sides
            if _machine(run, side.rows[0]) == _machine(side.run, side.rows[0])
        ]
        own = [side for side in sides if side.run is run] or alike
        return f"{', '.join(side.label for side in own)}: " if own else ""

    def _of(self, *commands: str) -> list[Workload]:
        return [workload for workload in self.workloads if workload.run.command in commands]

    def _whole(self, command: str) -> Iterator[Panel]:
        return (
            Panel("", "", PAGES[command].blocks(run)) for run in self.runs if run.command == command
        )

    def _verdicts(self) -> Iterator[Panel]:
        cautions = across_runs.warnings(self.sides)
        if not all(run.complete for run in self.runs):
            cautions.append("A run was stopped before it finished.")
        for run in self.runs:
            if run.command in ("check", "diff"):
                said = (check_page if run.command == "check" else diff_page).verdict(run)
                found = diff_page.regressions(run)[:_MOST_REGRESSIONS]
                verdict = Verdict(figures.capitalised(said), run.passed, found)
                yield Panel(run.command, "", [verdict])
        # Where paths were timed, that is the answer; the other commands have their sections.
        answered = {workload.title for workload in self.timed}
        for workload in self._of(*_WITH_KERNELS, "breaks", "shapes", "portability"):
            if workload.run.command in _WITH_KERNELS or workload.title not in answered:
                yield workload.panel(summaries.verdict(workload))
        if cautions:
            yield Panel("", "", [Verdict("", False, cautions)])

    def _latency(self) -> Iterator[Panel]:
        if self.sides:
            yield Panel("", "", across_runs.page(self.sides))
        for workload in self.timed:
            rows = workload.rows
            chart = charts.latency(rows, self.series)
            yield workload.panel(chart, *run_page.tables(rows), run_page.remarks(rows))

    def _compile_time(self) -> Iterator[Panel]:
        for workload in self.timed:
            if (chart := charts.compile_time(workload.rows, self.series)).bars:
                yield workload.panel(chart)

    def _fusion(self) -> Iterator[Panel]:
        for workload in self.listed:
            rows = workload.rows
            listed = [row for row in rows if row.kernels is not None]
            tables = [
                Folded(f"Every kernel of {row.path}", kernels_page.listing(row)) for row in listed
            ]
            yield workload.panel(
                listed and fusion_map(listed, self.by),
                *(fusion_page.findings(listed, self.by) if listed else ()),
                figures.remarks(rows, {row.path: words.remarks(row) for row in rows}),
                *tables,
            )

    def _roofline(self) -> Iterator[Panel]:
        for workload in self.timed:
            rows = workload.rows
            bounds = {row.path: [_bound(row)] for row in rows}
            yield workload.panel(
                charts.roofline(rows, self.series),
                Paragraph(words.roofline(rows)),
                figures.remarks(rows, bounds),
            )

    def _shapes(self) -> Iterator[Panel]:
        for workload in self._of("shapes"):
            rows = workload.rows
            overlapped = any(row.stall_s and row.compile_overlapped for row in rows)
            yield workload.panel(
                charts.sweep(rows, self.series) or Paragraph("Latency is missing: none was timed."),
                *shapes_page.workload(rows),
                overlapped and Paragraph(figures.OVERLAPPED),
            )

    def _breaks(self) -> Iterator[Panel]:
        traced = self._of("breaks", "check")
        titles = {workload.title for workload in traced}
        for workload in (*traced, *(w for w in self.timed if w.title not in titles)):
            known = {
                place: line
                for other in self.listed
                if other.title == workload.title
                for row in other.rows
                for place, line in row.source_lines.items()
            }
            row = next((row for row in workload.rows if row.breaks is not None), workload.rows[0])
            sites = break_sites.excerpts(
                row.breaks or (), known, getattr(row, "settings_tried", ())
            )
            if not isinstance(row, RunResult):
                remarks = figures.remarks([row], {row.path: row.warnings + row.notes})
                yield workload.panel(
                    Paragraph(breaks_page.summary(row)),
                    *sites,
                    *breaks_page.afterword(row),
                    remarks,
                )
            elif row.breaks is not None:
                counts = (plural(len(row.breaks), "break"), plural(row.graphs or 0, "graph"))
                yield workload.panel(Paragraph(f"{' and '.join(counts)}, on {row.path}."), *sites)

    def _portability(self) -> Iterator[Panel]:
        for workload in self._of("portability"):
            row = workload.rows[0]
            lines = [[a.question, *portability_page.said(a)] for a in row.answers]
            yield workload.panel(Answers(lines), figures.remarks([row], {row.path: row.warnings}))

    def _environment(self) -> Iterator[Panel]:
        shown: dict[str, tuple[list[str], dict[str, Any]]] = {}
        for run in self.runs:
            sides = ("before", "after") if run.command == "diff" else ()
            parts = {side: run.environment.get(side, {}) for side in sides}
            for name, environment in (parts or {run.command: run.environment}).items():
                key = repr([environment.get(part) for part in ("hardware", "versions", "settings")])
                started = environment.get("started", "undated")
                shown.setdefault(key, ([], environment))[0].append(
                    f"{self._letters(run)}{name}, {started}"
                )
        for names, environment in shown.values():
            yield Panel("; ".join(names), "", [summaries.environment_table(environment)])
        given = {run.command for run in self.runs}
        absent = [name for name in ("shapes", "breaks", "portability") if name not in given]
        if self.timed and absent:
            said = [f"{name}: no run of crosspath {name} was given" for name in absent]
            yield Panel("Not in this report", "", [Bullets(said)])


def _machine(run: Run, row: Any) -> str:
    torch = f"torch {run.environment.get('versions', {}).get('torch', '?')}"
    if getattr(row, "generated_only", False):
        return torch
    return f"{likeness.hardware_name(run.environment, row.device)}, {torch}"


def _bound(row: RunResult) -> str:
    figure = "kernels" if row.kernels is None else "bound_by"
    return words.bound(row) or f"missing: {charts.why_missing(row, figure)}"
