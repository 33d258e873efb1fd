"""One row of `run`: compile, verify, time, then look inside."""

import contextlib
import time
from collections.abc import Iterator
from statistics import median

import torch

from crosspath.base.errors import NotMeasured, Unsupported, describe
from crosspath.base.notices import notice
from crosspath.capture.rank_sync import all_ranks
from crosspath.models.workload.module_state import bytes_held
from crosspath.models.workload.workload import Outcome
from crosspath.records.artifacts import Artifacts
from crosspath.records.checks import WORST_FIRST, OutputCheck
from crosspath.records.kernels import Roofline
from crosspath.records.measurements import Compilation, Correctness, HostTime, KernelList, Profile
from crosspath.records.row import PassResult, StatusInfo, status_of
from crosspath.runtime import memory, requests
from crosspath.verify.check_call import check_call
from crosspath.verify.judge import Expected, Tolerance, harmless_aliases, judge, worst_error
from crosspath.worker.context import WorkerContext
from crosspath.worker.ranks import Rank, RankRunner, join_ranks
from crosspath.worker.roofline import roofline_of
from crosspath.worker.runner import LoadedModel, Runner

# Dynamo gives up on a function after 8 compiles, and this many calls bring that out.
_CALLS_TO_SHOW_RECOMPILES = 10
_WARM_UP_ROUND_S = 0.02
_STABLE_WITHIN = 0.03


def open_case(context: WorkerContext, request: requests.OpenCase) -> None:
    case = request.case
    if case.ranks > 1 and case.path.ranks is None:
        raise Unsupported(case.path.no_ranks)
    if request.rank:
        join_ranks(context, *request.rank)
    path = context.path  # imported while the model is being built
    if case.ranks > 1 and case.path.mesh_module and not case.on_gpu:
        path.make_host_devices(case.ranks)
    # The device's context and the judge's code are not the path's time or memory.
    sample: Outcome = {"": torch.ones(8, device=context.case.device).cpu()}
    judge(sample, Expected(sample, sample), Tolerance("float32"), 1)


def start_runner(context: WorkerContext, artifacts: Artifacts) -> Runner:
    model, rank = LoadedModel(context, artifacts), context.find(Rank)
    return context.hold(RankRunner(model, rank) if rank else Runner(model))


def compile_only(context: WorkerContext, request: requests.Compile) -> float:
    runner = start_runner(context, request.artifacts)
    inputs, start = runner.workload.inputs.fresh(), time.perf_counter()
    runner.bound[None] = runner.compiled.bind(inputs)
    runner.compiled.call(runner.bound[None])
    return runner.prepare_s + time.perf_counter() - start


def verify(
    context: WorkerContext, request: requests.Verify
) -> PassResult[Correctness, Compilation]:
    artifacts = request.artifacts
    runner = start_runner(context, artifacts)
    seconds, calls = runner.prepare_s, []
    compiled, inputs, bound = runner.compiled, runner.workload.inputs, None
    for number in (1, 2):
        expected = runner.model.reference().expected(number)
        call = check_call(runner, inputs, expected, number=number, bound=bound)
        if call.exception:  # it cannot be timed, even if eager raises too
            raise call.exception
        runner.target.enter("run")
        runner.bound[None], call.outcome = call.bound, {}
        bound = None if runner.workload.effects.objects else call.bound
        calls.append(call)
    seconds += calls[0].seconds
    checks = [check for call in calls for check in call.checks]
    worst = min((call.result for call in calls), key=lambda each: WORST_FIRST.index(each.status))
    if runner.workload.effects.python_state:
        with contextlib.suppress(Exception):  # a model may run out of room, as in eager
            for _ in range(_CALLS_TO_SHOW_RECOMPILES - 2):
                compiled.call(runner.bound[None])
    found = verified(runner, checks, seconds, status_of(worst.status, worst.reason))
    aliases = harmless_aliases(calls[0].shared_memory, expected) if worst.status == "ok" else {}
    for name, owner in aliases.items():
        found.notices.append(notice("shares-memory", output=name, owner=owner))
    return found


def verified(
    runner: Runner, checks: list[OutputCheck], seconds: float, status: StatusInfo
) -> PassResult[Correctness, Compilation]:
    """`seconds` is the wait for the first result."""
    facts = runner.compiled.facts()
    compiles = runner.compiled.compiles()
    artifacts = runner.model.artifacts
    correctness = Correctness(
        error=worst_error(checks),
        reference=runner.model.reference().name,
        outputs=checks,
        quantization_error=artifacts.quantization_error,
    )
    compilation = Compilation(
        compile_s=seconds if compiles else 0.0,
        graphs=facts.graphs,
        compiles=compiles,
        breaks=facts.breaks,
        took_effect=facts.took_effect,
        details=facts.details,
        replaced=facts.replaced,
        weight_bytes=artifacts.model.weight_bytes,
    )
    found = PassResult(correctness, compilation, status=status, notices=facts.all_notices())
    if correctness.error is None:
        found.missing["error"] = "the outputs could not be compared as numbers"
    return found


def warm_up(runner: Runner, request: requests.WarmUp) -> None:
    runner.settle_on_cores()
    longest = request.seconds if request.step is None else 2 * _WARM_UP_ROUND_S
    end, previous = time.perf_counter() + longest, 0.0
    while all_ranks(time.perf_counter() < end):
        current = median(runner.time_calls(_WARM_UP_ROUND_S, request.step) or [0.0])
        if all_ranks(abs(current - previous) < _STABLE_WITHIN * current):
            return
        previous = current


def time_round(runner: Runner, request: requests.TimeRound) -> list[float]:
    return runner.time_calls(request.seconds, request.step)


def time_back_to_back(runner: Runner, request: requests.TimeBackToBack) -> float | str:
    try:
        return runner.time_back_to_back(request.calls)
    except NotMeasured as error:
        return str(error)


def host_time(runner: Runner, request: requests.SplitHostTime) -> PassResult[HostTime]:
    found = PassResult(HostTime())
    with _or_missing(found.missing, "guard_ms"):
        guards, python, graphs = (1000 * s for s in runner.compiled.host_time(runner.ready))
        return PassResult(HostTime(guard_ms=guards, python_ms=python, graph_ms=graphs))
    return found


def measure_memory(runner: Runner, request: requests.MeasureMemory) -> PassResult[Profile]:
    profile, compiled = Profile(worker_peak_bytes=memory.peak_bytes()), runner.compiled
    found = PassResult(profile)
    profile.model_bytes = bytes_held(runner.workload.module)
    with _or_missing(found.missing, "peak_memory_bytes"):
        bound = runner.ready(list(runner.mix)[-1])
        if runner.target.on_gpu:
            profile.peak_memory_bytes, profile.memory_basis = compiled.gpu_memory(bound)
            if compiled.estimates_gpu_memory:
                found.notices.append(notice("memory-estimated", basis=profile.memory_basis))
            return found
        kept = max(0, memory.private_bytes() - runner.loaded_bytes)
        if own := compiled.cpu_memory(bound):
            profile.peak_memory_bytes, profile.memory_basis = own
            profile.compiler_memory_bytes = kept
        else:
            profile.peak_memory_bytes = kept + memory.added_during(lambda: compiled.call(bound))
            profile.memory_basis = "resident memory, with the compiler's own"
            found.notices.append(notice("memory-not-apart"))
    return found


def inspect(runner: Runner, request: requests.Inspect) -> PassResult[Profile]:
    """Looking changes the program, so this comes after the last round of timing."""
    found, compiled = measure_memory(runner, requests.MeasureMemory()), runner.compiled
    (profile,) = found.records
    with _or_missing(found.missing, "kernel_count"):
        kernels = compiled.count_kernels(runner.ready())
        profile.kernel_count, profile.kernel_unit = kernels.count, kernels.unit
        profile.kernel_ms = kernels.milliseconds
    return found


def list_kernels(runner: Runner, request: requests.ListKernels) -> PassResult[KernelList]:
    found = PassResult(KernelList())
    with _or_missing(found.missing, "kernels"):
        return PassResult(
            KernelList(**vars(runner.compiled.kernels(runner.ready(), request.stages)))
        )
    return found


def measure_roofline(runner: Runner, request: requests.MeasureRoofline) -> Roofline:
    return roofline_of(runner.target, request.cache, request.keep)


@contextlib.contextmanager
def _or_missing(missing: dict[str, str], figure: str) -> Iterator[None]:
    try:
        yield
    except NotMeasured as error:
        missing[figure] = str(error)
    except Exception as error:
        missing[figure] = f"measuring it raised {describe(error)}"
