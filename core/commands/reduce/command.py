"""`reduce`: from a wrong or failing row to its op, its line, its culprit and a script."""

import re
import time
from functools import partial
from typing import Annotated, Any

from crosspath.commands.reduce.locate import fault_of, shrink
from crosspath.commands.reduce.records import ReducedProgram, ReduceResult
from crosspath.engine.command import Models, command
from crosspath.engine.flags import Flag, positive
from crosspath.engine.jobs import fill, make_cases, make_jobs
from crosspath.engine.options import COMPILING, DEVICE, MODEL, PATHS, SAVING, TRIALS, read_options
from crosspath.engine.passes import verify
from crosspath.engine.path_registry import choose_paths
from crosspath.engine.rounding import explain_rounding, locate_eagers_error
from crosspath.engine.schedule import Comparison, Passes, compare
from crosspath.engine.session import open_session
from crosspath.engine.steps import judge_steps, verify_with_steps
from crosspath.engine.trials import try_inputs
from crosspath.records.measurements import Blame
from crosspath.records.row import PassResult
from crosspath.records.run import Run

_BUDGET = Flag("For shrinking each fault. Default: 300.", "SECONDS", float)


@command(
    MODEL.plus("inputs", "submodule", "train"),
    DEVICE.plus("autocast", "quantize"),
    PATHS,
    COMPILING.plus("compile_options", "memory"),
    TRIALS.plus("steps"),
    SAVING.plus("shard"),
)
def reduce(
    models: Models, *, budget: Annotated[float | None, _BUDGET] = None, **options: Any
) -> Run:
    """Which op is wrong, and whose fault is it?

    A row with a fault gets `culprit`, `ops`, `location`, `cure` and `script`. With `out`, the first
    script is written there as repro.py.
    """
    settings = read_options(options)
    seconds = positive(300.0 if budget is None else budget, "--budget")

    def reduce_each(comparison: Comparison[Any]) -> None:
        for job in comparison.jobs:
            job.close()
            job.row.missing["latency_ms"] = "reduce does not time"
        for job in comparison.jobs:
            if fault := fault_of(job, in_full=True):
                row, found, start = job.row, PassResult(Blame(), ReducedProgram()), time.monotonic()
                row.reduced_input = fault.trial.name if fault.trial else "the example"
                try:
                    for better in shrink(job, fault, seconds):
                        found = better
                finally:
                    fill(row, found)
                    row.reduce_s = time.monotonic() - start
                    row.script_file = _file_name(row, session.run)
                    session.save(with_files=True)

    cases = make_cases(settings.specs(models), settings, partial(choose_paths, settings.paths))
    with open_session("reduce", settings) as session:
        session.run.environment["folder"] = settings.out and str(settings.out)
        rounding = partial(explain_rounding, first=verify_with_steps)
        passes = Passes[Any](
            verify, [try_inputs, judge_steps, rounding, locate_eagers_error, reduce_each]
        )
        compare(session, make_jobs(session, cases, ReduceResult), passes)
    return session.run


def _file_name(row: ReduceResult, run: Run) -> str | None:
    earlier = sum(other.script_file is not None for other in run.results)
    suffix = f"-{earlier + 1}-{re.sub(r'[^a-z0-9]+', '-', row.path)}" if earlier else ""
    return row.reduced.script and f"repro{suffix}.py"
