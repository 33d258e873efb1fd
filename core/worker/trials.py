"""Makes further inputs with their references, and tries a compiled path on them."""

import time
from collections.abc import Iterator
from dataclasses import replace

import cloudpickle
import torch
from torch import Tensor

from crosspath.base.notices import Notice, notice
from crosspath.models.workload import snapshot
from crosspath.models.workload.module_state import Checkpoint
from crosspath.models.workload.workload import Inputs
from crosspath.paths.export.dynamic_shapes import input_signature
from crosspath.records.artifacts import Artifacts, TrialInput, TrialInputs
from crosspath.records.case import ModelTransforms
from crosspath.records.checks import Trial, are_off_in_value
from crosspath.runtime import requests
from crosspath.verify import precision
from crosspath.verify.check_call import CheckedCall, check_call
from crosspath.verify.devices import still_works
from crosspath.verify.input_fuzzing import fuzzed_inputs
from crosspath.verify.judge import FLOORS, Expected, overflows
from crosspath.verify.near_ties import WatchingWrites
from crosspath.verify.oracle import Oracle
from crosspath.verify.stepping import EagerStops, Stepper
from crosspath.worker.builder import reference_of
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel, Runner, loaded_model

_MOST_CALLS = 16
# Made-up inputs are fitted into about this time. There is always one, and a second has more room.
_SECONDS, _SECONDS_FOR_A_SECOND = 1.0, 1.5
# What judging an element costs, on all paths, and what an input costs in calls of eager.
_SECONDS_AN_ELEMENT, _CALLS_AN_INPUT, _CALLS_FOR_NEAR_TIES = 1e-7, 8, 18


def prepare(context: WorkerContext, request: requests.PrepareTrials) -> TrialInputs:
    loaded = loaded_model(context, request.artifacts)
    workload, example, found = loaded.workload, loaded.reference(), TrialInputs()
    snapshot.load_snapshot(workload, request.artifacts.snapshot, str(loaded.target.device))

    def running(name: str) -> None:
        (request.folder / requests.RUNNING).write_text(name)

    own = dict(_matching_calls(loaded, request, found.notices))
    made_up = dict(_plausible(loaded, request, example.calls[0], found.notices))
    extreme = dict(fuzzed_inputs(workload, True, loaded.case.seed)) if request.stress else {}
    inputs = own | made_up | extreme
    expected = {name: Expected({}, {}, raises=how) for name, how in request.fatal.items()}
    if names := [name for name in inputs if name not in expected]:
        oracle = Oracle(workload, request.artifacts.snapshot, loaded.target)
        given = [inputs[name] for name in names]
        expected |= zip(
            names, oracle.on_other_inputs(given, example, lambda i: running(names[i])), strict=True
        )
    for number, name in enumerate(inputs):
        # Made-up inputs that the model turns to NaN are not ones that it is meant for.
        if name in made_up and (
            expected[name].raises or _finite(example.calls[0]) > _finite(expected[name])
        ):
            continue
        torch.save(
            (inputs[name], expected[name]), file := request.folder / f"{number}.pt", cloudpickle
        )
        found.inputs.append(TrialInput(name, file, bool(expected[name].raises), name not in own))
    for name in own:
        if overflowed := overflows(expected[name]):
            found.notices.append(notice("eager-overflows", output=f"{overflowed[0]} of {name}"))
            break
    return found


def run_trial(runner: Runner, request: requests.RunTrial) -> Trial:
    inputs, expected = load_trial(request.input)
    runner.compiled.reset()
    is_made_up = request.input.is_made_up
    if expected.raises or not runner.target.same_draws:
        call = check_call(runner, inputs, expected, is_made_up=is_made_up)
        if not call.exception and (fault := runner.compiled.audit(call.bound)):
            return Trial(request.input.name, status="wrong", reason=fault)
        if not _may_be_an_accident(runner, call):
            return Trial(request.input.name, **vars(call.result))
        runner.compiled.reset()
    try:
        call = Stepper(runner, runner.model.reference()).check(inputs, 1, is_made_up)
    except EagerStops as error:
        return Trial(request.input.name, status="unverified", reason=f"eager raises {error}")
    return Trial(request.input.name, **vars(call.result))


def _may_be_an_accident(runner: Runner, call: CheckedCall) -> bool:
    """In training, a flipped ReLU or an optimiser can blow a rounding up."""
    is_as_written = runner.case.transforms == ModelTransforms() and not runner.case.quantize
    can_retry = runner.model.artifacts.trains and runner.compiled.uses_the_modules_data
    is_off = call.result.status == "wrong" and are_off_in_value(call.checks)
    return is_off and can_retry and is_as_written


def upcast(context: WorkerContext, request: requests.Upcast) -> tuple[Artifacts, list[TrialInput]]:
    artifacts, folder, dtype = request.artifacts, request.folder, getattr(torch, request.dtype)
    loaded = LoadedModel(context, artifacts)
    workload, has_calls = loaded.workload, artifacts.calls is not None
    wider = replace(artifacts, model=replace(artifacts.model, dtype=request.dtype), is_upcast=True)
    wider.snapshot, wider.reference = folder / "snapshot", folder / "reference.pt"
    # Parts that the model itself computes in float32 stay so.
    wider.floor, wider.trials = FLOORS["float32"], None
    torch.set_default_dtype(dtype)
    precision.configure_torch(loaded.case.device, request.dtype)
    target = replace(loaded.target, dtype=request.dtype, autocast=False)
    snapshot.cast(workload, dtype)
    snapshot.save_snapshot(workload, wider.snapshot)
    if has_calls:
        wider.calls = folder / "calls.pt"
        reference_of(loaded.case, loaded.loader, workload, wider.snapshot, target).save(wider.calls)
        workload.calls = []
    example = reference_of(loaded.case, loaded.loader, workload, wider.snapshot, target)
    example.save(wider.reference)
    if not request.trials:
        return wider, []
    given = [snapshot.cast_values(load_trial(trial)[0], dtype) for trial in request.trials]
    answers = Oracle(workload, wider.snapshot, target).on_other_inputs(
        given, example, lambda _: None
    )
    trials = [replace(trial, file=folder / trial.file.name) for trial in request.trials]
    for trial, inputs, expected in zip(trials, given, answers, strict=True):
        torch.save((inputs, expected), trial.file, cloudpickle)
    return wider, trials


def load_trial(trial: TrialInput) -> tuple[Inputs, Expected]:
    return torch.load(trial.file, weights_only=False)


def _matching_calls(
    loaded: LoadedModel, request: requests.PrepareTrials, notices: list[Notice]
) -> Iterator[tuple[str, Inputs]]:
    workload, calls = loaded.workload, loaded.listed_calls()
    form = input_signature(workload, workload.inputs)
    matching = {
        n: call for n, call in enumerate(calls, 1) if input_signature(workload, call) == form
    }
    are_sent = request.artifacts.calls is not None  # every one, in order, apart from the trials
    most = len(matching) if request.leave_none_out and not are_sent else _MOST_CALLS
    if len(matching) < len(calls) and not are_sent:
        notices.append(notice("other-calls", count=len(calls) - len(matching), of=len(calls)))
    if len(matching) > most and not are_sent:
        notices.append(notice("trials-left-out", count=len(matching) - most))
    for number, call in list(matching.items())[:most]:
        yield f"item {number} of calls()", call


def _plausible(
    loaded: LoadedModel, request: requests.PrepareTrials, example: Expected, notices: list[Notice]
) -> Iterator[tuple[str, Inputs]]:
    """Those that eager takes, and on which its result is defined."""
    workload, effects = loaded.workload, loaded.workload.effects
    start = Checkpoint(workload.module, effects.state + effects.python_state)
    elements = sum(value.numel() for value in example.eager.values() if isinstance(value, Tensor))
    calls = _CALLS_AN_INPUT + (_CALLS_FOR_NEAR_TIES if example.decides else 0)
    waiting = [
        pair
        for pair in fuzzed_inputs(workload, False, loaded.case.seed)
        if pair[0] not in request.fatal
    ]
    seconds: list[float] = []
    for done, (name, inputs) in enumerate(waiting):
        each = elements * _SECONDS_AN_ELEMENT + calls * min(seconds, default=0)
        room = _SECONDS_FOR_A_SECOND if len(seconds) == 1 else _SECONDS
        if len(seconds) * each > room and not request.leave_none_out:
            notices.append(notice("trials-left-out", count=len(waiting) - done))
            return
        (request.folder / requests.RUNNING).write_text(name)
        began, given = time.perf_counter(), inputs.fresh()
        try:
            with WatchingWrites(), loaded.target.mixed_precision():
                workload.module(*given.args, **given.kwargs)
        except Exception:
            if not still_works(loaded.target.device):
                raise
        else:
            seconds.append(time.perf_counter() - began)
            yield name, inputs
        start.restore()


def _finite(expected: Expected) -> bool:
    floats = (v for v in expected.truth.values() if isinstance(v, Tensor) and v.is_floating_point())
    return not any(
        value.double().isnan().any() or value.double().isposinf().any() for value in floats
    )
