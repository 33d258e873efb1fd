"""One row of `run`: compile, verify, time, then look inside."""

import contextlib
import time
from collections.abc import Iterator
from statistics import median

from crosspath.base.errors import NotMeasured, Unsupported, describe
from crosspath.base.notices import notice
from crosspath.capture.rank_sync import all_ranks
from crosspath.commands.generate.worker import DecodeRunner
from crosspath.records.artifacts import Artifacts
from crosspath.records.checks import WORST_FIRST, StageListener
from crosspath.records.kernels import Roofline
from crosspath.records.measurements import Inspected, Listed, Verified
from crosspath.records.row import Record
from crosspath.runtime import memory, requests
from crosspath.verify.check_call import check_call
from crosspath.verify.judge import harmless_aliases, worst_error
from crosspath.worker.ranks import Mesh, Rank
from crosspath.worker.roofline import roofline_of
from crosspath.worker.runner import LoadedCase

# Dynamo gives up on a function after 8 compiles, and this many calls bring that out.
_CALLS_TO_SHOW_RECOMPILES = 10
_WARM_UP_ROUND_S = 0.02
_STABLE_WITHIN = 0.03


def open_case(enter: StageListener, request: requests.OpenCase) -> LoadedCase:
    case = request.case
    if case.spec.decoding and case.spec.decoding.generates:
        return DecodeRunner(enter, case)
    if request.rank:
        return Rank(enter, case, *request.rank)
    if case.ranks > 1 and case.path.ranks is None:
        raise Unsupported(case.path.no_ranks)
    return Mesh(enter, case) if case.ranks > 1 else LoadedCase(enter, case)


def compile_only(loaded: LoadedCase, request: requests.Compile) -> float:
    seconds, start = _prepare(loaded, request.artifacts), time.perf_counter()
    loaded.bound[None] = loaded.compiled.bind(loaded.workload.inputs.fresh())
    loaded.compiled.call(loaded.bound[None])
    return seconds + time.perf_counter() - start


def verify(loaded: LoadedCase, request: requests.Verify) -> Verified:
    artifacts = request.artifacts
    seconds, calls = _prepare(loaded, artifacts), []
    compiled, inputs, bound = loaded.compiled, loaded.workload.inputs, None
    for number in (1, 2):
        expected = loaded.reference().expected(number)
        call = check_call(loaded, inputs, expected, number=number, bound=bound)
        if call.exception:  # it cannot be timed, even if eager raises too
            raise call.exception
        loaded.enter("run")
        loaded.bound[None], call.outcome = call.bound, {}
        bound = None if loaded.workload.effects.objects else call.bound
        calls.append(call)
    seconds += calls[0].seconds
    found = Verified(outputs=[check for call in calls for check in call.checks])
    worst = min((call.result for call in calls), key=lambda each: WORST_FIRST.index(each.status))
    found.status, found.reason = worst.status, worst.reason
    if loaded.workload.effects.python_state:
        with contextlib.suppress(Exception):  # a model may run out of room, as in eager
            for _ in range(_CALLS_TO_SHOW_RECOMPILES - 2):
                compiled.call(loaded.bound[None])
    facts = compiled.facts()
    found.error, found.reference = worst_error(found.outputs), loaded.reference().name
    if found.error is None:
        found.missing["error"] = "the outputs could not be compared as numbers"
    found.compiles = compiled.compiles()
    found.compile_s = seconds if found.compiles else 0.0
    found.notices, found.details = facts.all_notices(), facts.details
    aliases = harmless_aliases(calls[0].shared_memory, expected) if worst.status == "ok" else {}
    for name, owner in aliases.items():
        found.notices.append(notice("shares-memory", output=name, owner=owner))
    found.took_effect, found.graphs, found.breaks = facts.took_effect, facts.graphs, facts.breaks
    found.weight_bytes, found.quantization_error = (
        artifacts.model.weight_bytes,
        artifacts.quantization_error,
    )
    return found


def warm_up(loaded: LoadedCase, request: requests.WarmUp) -> None:
    loaded.settle_on_cores()
    longest = request.seconds if request.step is None else 2 * _WARM_UP_ROUND_S
    end, previous = time.perf_counter() + longest, 0.0
    while all_ranks(time.perf_counter() < end):
        current = median(loaded.time_calls(_WARM_UP_ROUND_S, request.step) or [0.0])
        if all_ranks(abs(current - previous) < _STABLE_WITHIN * current):
            return
        previous = current


def time_round(loaded: LoadedCase, request: requests.TimeRound) -> list[float]:
    return loaded.time_calls(request.seconds, request.step)


def time_back_to_back(loaded: LoadedCase, request: requests.TimeBackToBack) -> float | str:
    try:
        return loaded.time_back_to_back(request.calls)
    except NotMeasured as error:
        return str(error)


def inspect(loaded: LoadedCase, request: requests.Inspect) -> Inspected:
    """Looking changes the program, so this comes after the last round of timing."""
    found, compiled = Inspected(worker_peak_bytes=memory.peak_bytes()), loaded.compiled
    with _or_missing(found, "peak_memory_bytes"):
        bound = loaded.ready()
        if loaded.target.on_gpu:
            found.peak_memory_bytes, found.memory_basis = compiled.gpu_memory(bound)
            if compiled.estimates_gpu_memory:
                found.notices.append(notice("memory-estimated", basis=found.memory_basis))
        else:
            peak = memory.peak_during(lambda: compiled.call(bound))
            found.peak_memory_bytes = max(0, peak - loaded.loaded_bytes)
            found.memory_basis = "resident memory"
    with _or_missing(found, "kernel_count"):
        kernels = compiled.count_kernels(loaded.ready())
        found.kernel_count, found.kernel_unit = kernels.count, kernels.unit
        found.kernel_ms = kernels.milliseconds
    return found


def list_kernels(loaded: LoadedCase, request: requests.ListKernels) -> Listed:
    found = Listed()
    with _or_missing(found, "kernels"):
        return Listed(**vars(loaded.compiled.kernels(loaded.ready(), request.stages)))
    return found


def measure_roofline(loaded: LoadedCase, request: requests.MeasureRoofline) -> Roofline:
    return roofline_of(loaded.target, request.cache, request.keep)


def _prepare(loaded: LoadedCase, artifacts: Artifacts) -> float:
    """Returns the seconds that the path took."""
    loaded.load(artifacts)
    loaded.loaded_bytes = memory.resident_bytes()
    return loaded.prepare()


@contextlib.contextmanager
def _or_missing(found: Record, figure: str) -> Iterator[None]:
    try:
        yield
    except NotMeasured as error:
        found.missing[figure] = str(error)
    except Exception as error:
        found.missing[figure] = f"measuring it raised {describe(error)}"
