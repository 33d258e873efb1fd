"""The report of `breaks`."""

from crosspath.base.records import BreaksResult, GraphBreak, Run
from crosspath.base.text import plural
from crosspath.reports import figures
from crosspath.reports.document import Block, Heading, Paragraph, Table
from crosspath.reports.figures import COSTS


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, (row, *_) in figures.by_workload(run.results).items():
        blocks += [Heading(title), Paragraph(summary(row))]
        blocks += [_site(found) for found in row.breaks or ()]
        blocks.append(figures.remarks([row], {row.path: row.warnings + row.notes}))
    return blocks + figures.footer(run, ["torch"])


def summary(row: BreaksResult) -> str:
    if row.breaks is None or row.graphs is None:
        return f"Its breaks are unknown: {figures.problem(row)}."
    gradients = "with gradients" if row.train else "under no_grad"
    return (
        f"{plural(len(row.breaks), 'break')} and {plural(row.graphs, 'graph')}, in {row.mode} mode "
        f"{gradients}. {row.ops_outside_graphs} of {plural(row.ops or 0, 'op')} "
        f"({row.uncompiled_share or 0:.0%}) ran outside any graph."
    )


def explanation(found: GraphBreak) -> list[list[str]]:
    times = "once" if found.hits == 1 else f"{found.hits} times"
    reached = f", reached {times} in a call" if found.hits else ""
    return [
        ["kind", f"{found.kind}{reached} (Dynamo: {found.message})"],
        ["cost", COSTS[found.cost].format(found.costs_function)],
        ["fix", found.fix],
    ]


def _site(found: GraphBreak) -> Table:
    rows = [["source", found.source or "(not available)"], *explanation(found)]
    return Table(["where", f"{found.file}:{found.line} in {found.function}"], rows, "lw")
