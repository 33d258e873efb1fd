"""The one verdict on a workload: what is right, and then what to use. Every format shows this."""

from collections.abc import Iterator, Sequence

from crosspath.analysis.recommend import Reason, Recommendation, fail_as_shapes_change, recommend
from crosspath.base.text import listing, plural
from crosspath.commands.shapes.records import ShapesResult
from crosspath.records.measurements import RunResult
from crosspath.records.path_info import EAGER
from crosspath.records.run import Advice, Run
from crosspath.reports.formatting import ON_CALLS, by_workload, on_calls, speed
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
_CHOICES: dict[Reason, str] = {
    "overflows": "No path can be recommended: the model itself overflows at this precision.",
    "none-qualifies": "No path can be recommended: none was both right and timed.",
    "alone": "Nothing was set beside it.",
    "disturbed": "There is no winner: the timing was disturbed. Run it again on a quiet machine.",
    "stopped": "There is no winner: the run ended before the paths were compared.",
    "only": "Use {path}, the only path that qualifies.",
    "none-faster": "Use {path}: no path that is right is clearly faster.",
    "fastest": "Use {path}, the fastest of those that are right.",
    "faster": "Use {path}: {speed} eager's speed{break_even}.",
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
    troubled, found = fail_as_shapes_change(rows, swept), recommend(rows, swept)
    said = [correctness(rows), *(_as_shapes_change(row, swept) for row in troubled)]
    all_right = all(row.is_correct for row in rows) and not troubled
    use = found.best.path if found.best else None
    return Advice(title, " ".join(said), " ".join(_choice(found)), use, all_right)


def correctness(rows: Sequence[RunResult]) -> str:
    said = []
    if right := [row for row in rows if row.is_correct]:
        said.append(_right_on(right, len(right) == len(rows)))
    elif any(row.is_eager for row in rows):
        is_wrong = all(row.status == "wrong" for row in rows)
        said.append("No path is right." if is_wrong else "No path was found right.")
    by_finding: dict[str, list[str]] = {}
    for row in rows:
        if row.status == "ok" and not row.passes_trials:
            by_finding.setdefault(_finding(row), []).append(row.path)
    for finding, paths in by_finding.items():
        who = f"Each of {listing(paths)}" if len(paths) > 1 else paths[0]
        said.append(f"{who} passes the example, but {finding}.")
    clauses, odd = [], [row.path for row in rows if row.blame.culprit == EAGER]
    if odd:
        said.append(f"Eager differs from {listing(odd)}, and eager is the odd one.")
    for status, (one, several) in _TROUBLE.items():
        if paths := [row.path for row in rows if row.status == status and row.path not in odd]:
            clauses.append(f"{listing(paths)} {several if len(paths) > 1 else one}")
    if clauses:
        said.append(f"{'; '.join(clauses)}.")
    return " ".join([*said, *_on_steps(rows)])


def _on_steps(rows: Sequence[RunResult]) -> Iterator[str]:
    by_count: dict[int, list[str]] = {}
    for row in (row for row in rows if row.compiler != EAGER):
        steps = row.consecutive
        if steps.first_bad_step:
            value = f", in {steps.first_bad_value}" if steps.first_bad_value else ""
            line = f", at {steps.first_bad_line}" if steps.first_bad_line else ""
            verb = "is imprecise" if row.status == "imprecise" else "has a fault"
            verb = "differs" if row.blame.culprit == EAGER else verb
            yield f"{row.path} {verb} at step {steps.first_bad_step}{value}{line}."
        elif row.status == "ok" and (steps.steps_compared or row.notice("keeps-state")):
            calls = max((check.call for check in row.correctness.outputs), default=0)
            by_count.setdefault(steps.steps_compared or calls, []).append(row.path)
    for count, paths in by_count.items():
        verb = "follow" if paths[1:] else "follows"
        yield f"{listing(paths)} {verb} eager for {plural(count, 'step')}."


def _right_on(rows: Sequence[RunResult], are_all: bool) -> str:
    compiled = [row for row in rows if row.compiler != EAGER]
    more = min((sum(t.status == "ok" for t in row.trials) for row in compiled), default=0)
    inputs = "the one input that was checked"
    if more:
        inputs = f"the example and {plural(more, 'other input')}"
    if len(rows) == 1:
        return f"{rows[0].path} is right on {inputs}."
    who = "Every path is" if are_all else f"{listing([row.path for row in rows])} are"
    return f"{who} right on {inputs}."


def _finding(row: RunResult) -> str:
    if not row.findings:
        return "could not be tried on other inputs"
    first, *more = row.findings
    alike = sum(trial.status == first.status for trial in more)
    said = f"{ON_CALLS[first.status]} {first.name}" + (f" and {alike} more" if alike else "")
    others = [trial for trial in more if trial.status != first.status]
    return f"{said}, and {on_calls(others, 'other input')}" if others else said


def _as_shapes_change(row: ShapesResult, swept: Sequence[ShapesResult]) -> str:
    able = [each.path for each in swept if each.compiler == row.compiler and each.status == "ok"]
    instead = f"; {able[0]} is right on all of them" if able else ""
    return f"As shapes change, {row.path} {on_calls(row.sweep.steps)}{instead}."


def _choice(found: Recommendation) -> Iterator[str]:
    best, figures = found.best, {}
    if best:
        calls = best.speedups.payback_calls
        break_even = f", with break-even after {calls:,} calls" if calls else ""
        figures = {
            "path": best.path,
            "speed": speed(best.speedups.speedup),
            "break_even": break_even,
        }
    yield _CHOICES[found.reason].format(**figures)
    if others := listing([row.path for row in found.tied if row is not best]):
        yield f"It ties with {others}{'' if best is found.tied[0] else ', and is simpler'}."
    if found.without_effect:
        yield f"{listing([row.path for row in found.without_effect])} did not fully take effect."
    if best and (limit := bound(best)):
        yield f"On {best.path} the model is {limit}."
