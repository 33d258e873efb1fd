"""What differs between a traced model and its entry in the baseline."""

from collections.abc import Iterator
from dataclasses import replace

from crosspath.analysis.break_diff import diff_breaks, excuses_more_compiles, one_a_statement
from crosspath.base.secrets import redact
from crosspath.base.text import listing, plural
from crosspath.commands.check.records import CheckResult
from crosspath.records.breaks import Change, GraphBreak, with_echoes
from crosspath.reports.formatting import COSTS, break_in_words, problem, untried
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
    broke = [change for change in changes if change.regression]
    rest = [*_uncompiled_changes(row, known, now, broke)]
    # A break splits the graph, so whatever is counted in graphs moves with it. But it does not
    # explain more changes between calls than the baseline had compiles for.
    recompiles = sum(not (again.follows or again.caused_by) for again in row.trace.recompiles)
    is_split = bool(broke) and recompiles < max(known.compiles or 0, 1)
    rest += _count_changes(row, known, now, update_with, explains=not is_split)
    moved = ("uncompiled", "kernels", "exports", "compiles" if is_split else "")
    if along := [c for c in rest if broke and c.regression and c.kind in moved]:
        said = (*broke[0].along_with, *(change.message for change in along))
        changes[0] = replace(broke[0], along_with=said)
    changes += [change for change in rest if change not in along]
    if now.mode != known.mode:
        changes.append(
            Change("mode", True, f"it is in {now.mode} mode, the baseline in {known.mode}")
        )
    return changes


def _break_changes(row: CheckResult, known: BaselineEntry) -> Iterator[Change]:
    # No line number, which moves, and no kind, which follows Dynamo's wording.
    diff = diff_breaks(
        known.breaks, row.trace.breaks or (), lambda b: (b.file, b.function, redact(b.statement))
    )

    def describe(found: GraphBreak) -> str:
        if found in diff.new:
            return f"new graph break {break_in_words(found)}. {untried(found.fix, found)}"
        cost = COSTS[found.cost].format(found.costs_function)
        return f"{cost}, because of the known break {break_in_words(found)}"

    for found, echoes in with_echoes(diff.new + diff.costlier):
        kind = "new-break" if found in diff.new else "uncompiled"
        places = listing([f"{echo.file}:{echo.line}" for echo in echoes])
        along = (f"{plural(len(echoes), 'more break')}, at {places}",) if echoes else ()
        yield Change(kind, True, describe(found), found.file, found.line, along_with=along)
    for gone in diff.fixed:
        message = f"fixed: the graph break in {gone.function} ({gone.kind}): {gone.statement}"
        yield Change("fixed-break", False, message, gone.file)


def _uncompiled_changes(
    row: CheckResult, known: BaselineEntry, now: BaselineEntry, reported: list[Change]
) -> Iterator[Change]:
    for function in set(now.at_recompile_limit) - set(known.at_recompile_limit):
        hit = next(
            (r for r in row.trace.recompiles if r.hit_limit and r.function == function), None
        )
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
    for part in row.trace.uncompiled:
        before = known.uncompiled.get(f"{part.file}:{part.function}", 0)
        if len(part.lines) > before:
            message = (
                f"{part.function} runs {plural(len(part.lines), 'statement')} outside any graph, "
                f"up from {before}"
            )
            yield Change("uncompiled", True, message, part.file, part.lines[0])


def _count_changes(
    row: CheckResult, known: BaselineEntry, now: BaselineEntry, update_with: str, explains: bool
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
            message = (
                "it exports now" if after else f"it no longer exports: {row.counts.export_failure}"
            )
            yield Change(name, not after, message)
        else:
            message = f"{after} {words}, {'up' if after > before else 'down'} from {before}"
            if name == "compiles" and after > before and row.counts.guards and explains:
                firsts = [again for again in row.trace.recompiles if not again.follows]
                causes = list(dict.fromkeys(again.cause for again in firsts))
                message += f", because {'; '.join(causes[:3])}" if causes else ""
                message += f"; guards that failed: {'; '.join(row.counts.guards[:3])}"
            excused = name == "compiles" and excuses_more_compiles(known.breaks, now.breaks)
            yield Change(name, after > before and not excused, message)


def entry_for(row: CheckResult, earlier: BaselineEntry | None = None) -> BaselineEntry:
    """What an earlier entry holds for a gate that was not asked for this time is kept."""
    earlier = earlier or BaselineEntry("")
    return BaselineEntry(
        mode=row.mode or "eval",
        breaks=sorted(
            KnownBreak(b.file, b.function, b.statement, b.kind, b.cost)
            for b in one_a_statement(row.trace.breaks or ())
        ),
        uncompiled={
            f"{part.file}:{part.function}": len(part.lines) for part in row.trace.uncompiled
        },
        nothing_compiled=not row.trace.graphs,
        at_recompile_limit=row.trace.at_recompile_limit,
        compiles=row.counts.compiles,
        as_built=row.mode != "program",
        exports=earlier.exports if row.counts.exports is None else row.counts.exports,
        kernels=earlier.kernels if row.counts.kernel_count is None else row.counts.kernel_count,
    )
