"""Makes further inputs with their references, and tries a compiled path on them."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cloudpickle
import torch
from torch import Tensor

from crosspath.base.errors import Unsupported, reason_for
from crosspath.base.notices import Notice, notice
from crosspath.base.records import Trial
from crosspath.models.workload import snapshot
from crosspath.models.workload.slots import Checkpoint
from crosspath.models.workload.workload import Inputs
from crosspath.paths.varying import form_of
from crosspath.runtime.requests import trials as requests
from crosspath.runtime.requests.trials import Prepared, TrialInput
from crosspath.worker import precision
from crosspath.worker.decisions import WatchingWrites
from crosspath.worker.devices import still_works
from crosspath.worker.handlers import handles
from crosspath.worker.judge import Expected, Tolerance, only_like_rounding, overflows, worst_error
from crosspath.worker.loaded import LoadedCase
from crosspath.worker.oracle import Oracle
from crosspath.worker.variants import variants

_MOST_CALLS = 16
# Made-up inputs are fitted into about this time. There is always one, and a second has more room.
_SECONDS, _SECONDS_FOR_A_SECOND = 1.0, 1.5
# What judging an element costs, on all paths, and what an input costs in calls of eager.
_SECONDS_AN_ELEMENT, _CALLS_AN_INPUT, _CALLS_FOR_NEAR_TIES = 1e-7, 8, 18


@handles
def prepare(loaded: LoadedCase, request: requests.PrepareTrials) -> Prepared:
    if not hasattr(loaded, "workload"):
        loaded.load(request.plan)
    workload, example, found = loaded.workload, loaded.reference(), Prepared()
    snapshot.load_snapshot(workload, request.plan.snapshot, str(loaded.target.device))

    def running(name: str) -> None:
        (request.folder / requests.RUNNING).write_text(name)

    own = dict(_matching_calls(loaded, found.notices))
    made_up = dict(_plausible(loaded, request, example.calls[0], found.notices))
    extreme = dict(variants(workload, True, loaded.case.seed)) if request.stress else {}
    inputs = own | made_up | extreme
    expected = {name: Expected({}, {}, raises=how) for name, how in request.fatal.items()}
    if names := [name for name in inputs if name not in expected]:
        oracle = Oracle(workload, request.plan.snapshot, loaded.target)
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
        found.inputs.append(TrialInput(name, file, bool(expected[name].raises)))
    return found


@handles
def run_trial(loaded: LoadedCase, request: requests.RunTrial) -> Trial:
    name, compiled = request.input.name, loaded.compiled
    inputs, expected = load_trial(request.input)
    try:
        loaded.refuse_what_cannot_be_exported(inputs)
        compiled.reset()
        checks = loaded.check_result(compiled.call(compiled.bind(inputs)), 1, expected)
    except Unsupported as error:
        return Trial(name, "unsupported", str(error))
    except Exception as error:
        if not still_works(loaded.target.device):
            raise
        if expected.raises:
            return Trial(name, "ok", "it raises, as eager does")
        return Trial(name, "failed", reason_for(error))
    status, reason = loaded.verdict(checks, inputs)
    if status == "wrong" and overflows(expected):
        return Trial(name, "unverified", "eager itself overflows, where the reference is finite")
    return Trial(name, status, reason, worst_error(checks), only_like_rounding(checks))


@handles
def rerun_in_float32(loaded: LoadedCase, request: requests.RerunInFloat32) -> list[float | None]:
    loaded.load(request.plan)
    workload = loaded.workload
    workload.calls = [load_trial(t)[0] if t else workload.inputs.fresh() for t in request.inputs]
    snapshot.cast(workload, torch.float32)
    given, workload.calls = workload.calls, []
    precision.configure_torch(loaded.case.device, "float32")
    loaded.target = target = replace(loaded.target, dtype="float32", autocast=False)
    loaded.tolerance = Tolerance("float32")
    with tempfile.TemporaryDirectory() as folder:
        snapshot.save_snapshot(workload, file := Path(folder, "float32.pt"))
        expected = Oracle(workload, file, target).on_other_inputs(
            given, loaded.reference(), lambda _: None
        )
        snapshot.load_snapshot(workload, file, str(target.device))
    compiled = loaded.compiled = loaded.path_module.prepare(workload, target)
    errors = []
    for inputs, answer in zip(given, expected, strict=True):
        compiled.reset()
        checks = loaded.check_result(compiled.call(compiled.bind(inputs)), 1, answer)
        errors.append(worst_error(checks) if loaded.verdict(checks)[0] == "ok" else None)
    return errors


def load_trial(trial: TrialInput) -> tuple[Inputs, Expected]:
    return torch.load(trial.file, weights_only=False)


def _matching_calls(loaded: LoadedCase, notices: list[Notice]) -> Iterator[tuple[str, Inputs]]:
    workload, case = loaded.workload, loaded.case
    calls = loaded.maker.listed_calls()
    dtype = precision.storage_dtype(case.dtype, case.autocast)
    calls = snapshot.cast_values(calls, dtype, str(loaded.target.device))
    form = form_of(workload, workload.inputs)
    matching = {n: call for n, call in enumerate(calls, 1) if form_of(workload, call) == form}
    if len(matching) < len(calls):
        notices.append(notice("other-calls", count=len(calls) - len(matching), of=len(calls)))
    if len(matching) > _MOST_CALLS:
        notices.append(notice("trials-left-out", count=len(matching) - _MOST_CALLS))
    for number, call in list(matching.items())[:_MOST_CALLS]:
        for tensor, like in zip(call.tensors(), workload.inputs.tensors(), strict=True):
            tensor.requires_grad_(like.requires_grad)
        yield f"item {number} of calls()", call


def _plausible(
    loaded: LoadedCase, request: requests.PrepareTrials, example: Expected, notices: list[Notice]
) -> Iterator[tuple[str, Inputs]]:
    """Those that eager takes, and on which its result is defined."""
    workload, effects = loaded.workload, loaded.workload.effects
    start = Checkpoint(workload.module, effects.state + effects.python_state)
    elements = sum(value.numel() for value in example.eager.values() if isinstance(value, Tensor))
    calls = _CALLS_AN_INPUT + _CALLS_FOR_NEAR_TIES * example.decides
    waiting = [
        pair for pair in variants(workload, False, loaded.case.seed) if pair[0] not in request.fatal
    ]
    seconds: list[float] = []
    for done, (name, inputs) in enumerate(waiting):
        each = elements * _SECONDS_AN_ELEMENT + calls * min(seconds, default=0)
        room = _SECONDS_FOR_A_SECOND if len(seconds) == 1 else _SECONDS
        if len(seconds) * each > room and not request.stress:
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
