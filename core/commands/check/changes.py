"""What differs between a traced model and its entry in the baseline."""

from collections.abc import Iterator

from crosspath.base.text import plural
from crosspath.commands.check.records import CheckResult
from crosspath.records.breaks import CHEAPEST_FIRST, Change, GraphBreak
from crosspath.reports.formatting import COSTS, problem
from crosspath.storage.baseline import (
    BaselineEntry,
    KnownBreak,
)


def find_changes(row: CheckResult, known: BaselineEntry | None, update_with: str) -> list[Change]:
    """`update_with` is the command that would accept them."""
    if row.status != "ok":
        return [Change("untraceable", True, f"it cannot be traced: {problem(row)}")]
    if known is None:
        return [Change("missing-baseline", True, f"it has no baseline; run `{update_with}`")]
    now = entry_for(row)
    changes = list(_break_changes(row, known))
    changes += _uncompiled_changes(row, known, now, [c for c in changes if c.regression])
    if now.mode != known.mode:
        changes.append(
            Change("mode", True, f"it is in {now.mode} mode, the baseline in {known.mode}")
        )
    return changes + list(_count_changes(row, known, now, update_with))


def _break_changes(row: CheckResult, known: BaselineEntry) -> Iterator[Change]:
    unmatched = list(known.breaks)
    for current, found in breaks_by_statement(row):
        same = [b for b in unmatched if b.identity == current.identity]
        match = current if current in same else next(iter(same), None)
        where = f"in {found.function} ({found.kind}): {found.source}"
        if match is None:
            message = f"new graph break {where}. {found.fix}"
            yield Change("new-break", True, message, found.file, found.line)
            continue
        unmatched.remove(match)
        if CHEAPEST_FIRST.index(found.cost) > CHEAPEST_FIRST.index(match.cost):
            cost = COSTS[found.cost].format(found.costs_function)
            message = f"{cost}, because of the known break {where}"
            yield Change("uncompiled", True, message, found.file, found.line)
    for gone in unmatched:
        message = f"fixed: the graph break in {gone.function} ({gone.kind}): {gone.statement}"
        yield Change("fixed-break", False, message, gone.file)


def _uncompiled_changes(
    row: CheckResult, known: BaselineEntry, now: BaselineEntry, reported: list[Change]
) -> Iterator[Change]:
    for function in set(now.at_recompile_limit) - set(known.at_recompile_limit):
        hit = next((r for r in row.recompiles if r.hit_limit and r.function == function), None)
        message = f"{function} now hits the recompile limit"
        if hit:
            yield Change(
                "uncompiled", True, f"{message}: {hit.cause}. {hit.fix}", hit.file, hit.line
            )
        else:
            yield Change("uncompiled", True, message)
    if reported:  # whatever else went uncompiled follows from those
        return
    if now.nothing_compiled and not known.nothing_compiled:
        yield Change("uncompiled", True, "nothing is compiled any more")
    for part in row.uncompiled:
        before = known.uncompiled.get(f"{part.file}:{part.function}", 0)
        if len(part.lines) > before:
            message = (
                f"{part.function} runs {plural(len(part.lines), 'statement')} outside any graph, "
                f"up from {before}"
            )
            yield Change("uncompiled", True, message, part.file, part.lines[0])


def _count_changes(
    row: CheckResult, known: BaselineEntry, now: BaselineEntry, update_with: str
) -> Iterator[Change]:
    compiles = "compiles" if now.mode == "program" else "compiles over its calls"
    figures = {"compiles": compiles, "kernels": "kernels", "exports": "export"}
    for name, words in figures.items():
        before, after = getattr(known, name), getattr(now, name)
        if after is None and name == "compiles" and before is not None:
            yield Change(name, True, "it has no calls any more, so its compiles go unchecked")
        elif after is None or after == before:
            continue
        elif before is None:
            message = f"the baseline has no figure for {words}; run `{update_with}`"
            yield Change("missing-baseline", True, message)
        elif name == "exports":
            message = "it exports now" if after else f"it no longer exports: {row.export_failure}"
            yield Change(name, not after, message)
        else:
            message = f"{after} {words}, {'up' if after > before else 'down'} from {before}"
            if name == "compiles" and after > before and row.guards:
                causes = list(dict.fromkeys(again.cause for again in row.recompiles))
                message += f", because {'; '.join(causes[:3])}" if causes else ""
                message += f"; guards that failed: {'; '.join(row.guards[:3])}"
            # Code that Dynamo used to skip cannot be compiled without more graphs.
            excused = name == "compiles" and _skipping_breaks(now) < _skipping_breaks(known)
            yield Change(name, after > before and not excused, message)


def _skipping_breaks(entry: BaselineEntry) -> int:
    return sum(known.cost != "resumed" for known in entry.breaks)


def breaks_by_statement(row: CheckResult) -> list[tuple[KnownBreak, GraphBreak]]:
    """One a statement: how many of its lines break depends on how it is formatted."""
    first: dict[tuple[str, int], GraphBreak] = {}
    for found in sorted(row.breaks or (), key=lambda found: (found.file, found.line)):
        first.setdefault((found.file, found.statement_line), found)
    return [
        (KnownBreak(b.file, b.function, b.statement, b.kind, b.cost), b) for b in first.values()
    ]


def entry_for(row: CheckResult, earlier: BaselineEntry | None = None) -> BaselineEntry:
    """What an earlier entry holds for a gate that was not asked for this time is kept."""
    earlier = earlier or BaselineEntry("")
    return BaselineEntry(
        mode=row.mode or "eval",
        breaks=sorted(known for known, _ in breaks_by_statement(row)),
        uncompiled={f"{part.file}:{part.function}": len(part.lines) for part in row.uncompiled},
        nothing_compiled=not row.graphs,
        at_recompile_limit=row.at_recompile_limit,
        compiles=row.compiles,
        exports=earlier.exports if row.exports is None else row.exports,
        kernels=earlier.kernels if row.kernel_count is None else row.kernel_count,
    )
