"""The one verdict on a workload: what is right, and then what to use. Every format shows this."""

from collections.abc import Sequence

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.base.text import listing, plural
from crosspath.commands.shapes.records import ShapesResult
from crosspath.records.measurements import RunResult
from crosspath.records.run import Advice, Run
from crosspath.reports.formatting import by_workload
from crosspath.reports.kernel_format import bound

# For one path, and for several.
_TROUBLE = {
    "wrong": ("gives a wrong answer", "give a wrong answer"),
    "imprecise": ("loses too much to rounding", "lose too much to rounding"),
    "unverified": ("could not be verified",) * 2,
    "unsupported": ("cannot run this model",) * 2,
    "failed": ("failed",) * 2,
    "crashed": ("crashed",) * 2,
    "timeout": ("timed out",) * 2,
    "not_run": ("did not run",) * 2,
}
_ON_A_TRIAL = {
    "unsupported": "cannot take",
    "failed": "fails on",
    "crashed": "crashes on",
    "timeout": "hangs on",
}
_TIMED_BY = ("run", "kernels", "fusion", "generate")


def verdicts(run: Run, others: Sequence[Run] = ()) -> list[Advice]:
    """A run of `shapes` on the same workload and machine counts too."""
    if run.command not in _TIMED_BY:
        return []
    alike = (o for o in others if o.environment.get("hardware") == run.environment.get("hardware"))
    swept = by_workload(row for o in alike if o.command == "shapes" for row in o.results)
    workloads = by_workload(row for row in run.results if not row.generated_only)
    return [advise(rows, swept.get(title, ()), title) for title, rows in workloads.items()]


def advise(
    rows: Sequence[RunResult], swept: Sequence[ShapesResult] = (), title: str = ""
) -> Advice:
    troubled = [
        row
        for row in swept
        if not row.is_correct and any(row.path == r.path for r in rows if r.is_correct)
    ]
    said = [correctness(rows), *(_as_shapes_change(row, swept) for row in troubled)]
    # A quantized row gives other answers, so choosing one is the reader's call.
    candidates = [r for r in rows if not r.quantize and all(r.path != t.path for t in troubled)]
    best, choice = _choose(candidates, len(rows))
    if best and best.bound_by:
        choice += f" On {best.path} the model is {bound(best)}."
    all_right = all(row.is_correct for row in rows) and not troubled
    return Advice(title, " ".join(said), choice, best.path if best else None, all_right)


def correctness(rows: Sequence[RunResult]) -> str:
    said = []
    if right := [row for row in rows if row.is_correct]:
        passed = [sum(t.status == "ok" for t in r.trials) for r in right if r.compiler != "eager"]
        more = min(passed, default=0)
        inputs = (
            f"the example and {plural(more, 'other input')}"
            if more
            else "the one input that was checked"
        )
        who = (
            "Every path is"
            if len(right) == len(rows) > 1
            else f"{listing([r.path for r in right])} {'are' if right[1:] else 'is'}"
        )
        said.append(f"{who} right on {inputs}.")
    elif any(row.is_eager for row in rows):
        is_wrong = all(row.status == "wrong" for row in rows)
        said.append("No path is right." if is_wrong else "No path was found right.")
    by_finding: dict[str, list[str]] = {}
    for row in rows:
        if row.status == "ok" and not row.passes_trials:
            by_finding.setdefault(_finding(row), []).append(row.path)
    for finding, paths in by_finding.items():
        said.append(
            f"{'Each of ' * (len(paths) > 1)}{listing(paths)} passes the example, but {finding}."
        )
    clauses = [
        f"{listing(paths)} {wording[len(paths) > 1]}"
        for status, wording in _TROUBLE.items()
        if (paths := [row.path for row in rows if row.status == status])
    ]
    return " ".join([*said, *([f"{'; '.join(clauses)}."] if clauses else [])])


def _finding(row: RunResult) -> str:
    if not row.findings:
        return "could not be tried on other inputs"
    first, *more = row.findings
    how = _ON_A_TRIAL.get(first.status, f"is {first.status} on")
    return f"{how} {first.name}" + (f" and {len(more)} more" if more else "")


def _as_shapes_change(row: ShapesResult, swept: Sequence[ShapesResult]) -> str:
    right = sum(step.status == "ok" for step in row.steps)
    able = [
        other.path for other in swept if other.compiler == row.compiler and other.status == "ok"
    ]
    instead = f", and {able[0]} all of them" if able else ""
    calls = plural(len(row.steps), "call")
    return f"As shapes change, {row.path} gets {right} of {calls} right{instead}."


def _choose(rows: Sequence[RunResult], count: int) -> tuple[RunResult | None, str]:
    if any(row.notice("eager-overflows") for row in rows):
        return None, "No path can be recommended: the model itself overflows at this precision."
    right = [row for row in rows if row.is_correct and row.latency_ms]
    eligible = [row for row in right if row.took_effect]
    hollow = [row.path for row in right if not row.took_effect]
    aside = f" {listing(hollow)} did not fully take effect." if hollow else ""
    if not eligible:
        return None, f"No path can be recommended: none was both right and timed.{aside}"
    if len(eligible) == 1 and count == 1:
        return None, "Nothing was set beside it."
    if len(eligible) == 1:
        return eligible[0], f"Use {eligible[0].path}, the only path that qualifies.{aside}"
    if not all(map(is_comparable, eligible)):
        return (
            None,
            "There is no winner: the timing was disturbed. Run it again on a quiet machine.",
        )
    eager = next((row for row in eligible if row.is_eager), None)
    if eager and any(row.versus_eager is None for row in eligible if row is not eager):
        return None, "There is no winner: the run ended before the paths were compared."
    winners = [row for row in eligible if row.versus_eager == "faster"] if eager else eligible
    if not winners:
        return eager, f"Use eager: no path that is right is clearly faster.{aside}"
    winners.sort(key=lambda row: row.latency_ms.median if row.latency_ms else 0)
    tied = [row for row in winners if not _beats(winners[0], row)]
    best = min(tied, key=lambda row: row.complexity)
    others = listing([row.path for row in tied if row is not best])
    tie = f" It ties with {others}{', and is simpler' * (best is not tied[0])}." if others else ""
    if best.speedup is None or eager is None:
        return best, f"Use {best.path}: no path that is right is clearly faster.{tie}{aside}"
    break_even = (
        f", with break-even after {best.payback_calls:,} calls" if best.payback_calls else ""
    )
    return (
        best,
        f"Use {best.path}: {best.speedup.median:.2f}× eager's speed{break_even}.{tie}{aside}",
    )


def _beats(row: RunResult, other: RunResult) -> bool:
    ratio = stats.speedup(row.samples_ms, other.samples_ms, bool(row.interleaved))
    return stats.verdict(ratio) == "faster"
