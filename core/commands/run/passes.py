"""The passes of `run`, which `kernels`, `fusion` and `portability` take too."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.commands.reduce.locate import locate
from crosspath.commands.run.records import FindExportable
from crosspath.engine.jobs import note
from crosspath.engine.obstacles import find_obstacles, stopped_by_export
from crosspath.engine.options import COMPILING, DEVICE, MODEL, PATHS, TIMING
from crosspath.engine.passes import (
    compile_warm,
    compute_speedups,
    inspect,
    list_kernels,
    measure_roofline,
    split_host_time,
    time,
    verify,
)
from crosspath.engine.rounding import explain_rounding, locate_eagers_error
from crosspath.engine.schedule import Comparison, Passes
from crosspath.engine.steps import judge_steps, verify_with_steps
from crosspath.engine.trials import try_inputs
from crosspath.records.measurements import RunResult
from crosspath.runtime.protocol import Failure


def find_exportable(comparison: Comparison[RunResult]) -> None:
    if not (refused := stopped_by_export(comparison.jobs)):
        return
    find_obstacles(refused)
    first, settings = refused[0], comparison.session.settings
    comparison.show("looking for parts that export")
    asked = first.eager_among(comparison.alive)
    if is_spare := asked.worker is None:
        asked.start()
    try:
        answer = asked.ask(FindExportable(first.artifacts))
    except (Failure, CrosspathError) as error:
        answer = None
        asked.close()
        for job in refused:
            job.row.missing["exportable"] = f"looking for parts that export stopped: {error}"
    if is_spare:
        asked.close()
    if answer is None or not answer[0]:
        return
    outer = f"{settings.submodule}." if settings.submodule else ""
    shares, complete = {outer + name: share for name, share in answer[0].items()}, answer[1]
    flags = replace(settings, submodule=next(iter(shares))).workload_flags()
    command = shlex.join(["crosspath", "run", first.row.model, *flags])
    if first.case.spec.kind == "live":
        command = f"submodule={next(iter(shares))!r}"
    for job in refused:
        note(job.row, notice("exportable", shares=shares, complete=complete, command=command))


# What `default_passes` and the cases for it have a use for, trials apart.
MEASURING_OPTIONS = (
    MODEL.plus("inputs", "submodule", "train"),
    DEVICE.plus("autocast", "quantize", "ranks"),
    PATHS.plus("locate"),
    COMPILING.plus("compile_options", "memory"),
    TIMING.plus("warm_cache"),
)


def default_passes(
    seconds_a_path: float = 1.5, stages: bool = False, trials: bool = True
) -> Passes[RunResult]:
    """With `stages`, each Triton kernel's IR and assembly are kept."""
    timing, listing = partial(time, seconds=seconds_a_path), partial(list_kernels, stages=stages)
    measure: list[Callable[[Comparison[RunResult]], None]] = [
        timing,
        split_host_time,
        inspect,
        listing,
    ]
    measure += [measure_roofline, find_exportable]
    if trials:
        measure += [try_inputs, judge_steps]
    rounding = partial(explain_rounding, first=verify_with_steps if trials else verify)
    measure += [rounding, locate_eagers_error, compile_warm, locate]
    return Passes(verify, measure, [compute_speedups])
