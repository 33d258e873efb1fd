"""Consecutive steps of a path, and the checks of a random model."""

import inspect
import itertools
import time
from dataclasses import replace

from torch import nn

from crosspath.base.errors import NotMeasured, describe
from crosspath.base.notices import Notice, notice
from crosspath.models.workload.loader import seed_everything
from crosspath.models.workload.module_state import Checkpoint, read_slots
from crosspath.models.workload.training import StockOptimiser
from crosspath.models.workload.workload import Inputs, Outcome
from crosspath.paths.export.dynamic_shapes import input_signature
from crosspath.records.artifacts import Artifacts
from crosspath.records.checks import OutputCheck
from crosspath.records.measurements import ConsecutiveSteps, Correctness
from crosspath.records.row import PassResult, status_of
from crosspath.runtime import requests
from crosspath.verify.check_call import CheckedCall, result_of_checks
from crosspath.verify.drift import FreeRun, distance, drifting
from crosspath.verify.own_backward import check_own_backward
from crosspath.verify.stepping import EagerStops, Stepper, every_buffer
from crosspath.worker.context import WorkerContext
from crosspath.worker.measure import start_runner
from crosspath.worker.runner import LoadedModel, Runner

# Unless a number was asked for, the steps end after this long.
_SECONDS = 15.0
_MOST_POINTS = 100


def own_backward(
    context: WorkerContext, request: requests.CheckOwnBackward
) -> list[OutputCheck] | str:
    try:
        return check_own_backward(_runner(context, request.artifacts))
    except NotMeasured as error:
        return str(error)


def judge_again(context: WorkerContext, request: requests.JudgeAgain) -> PassResult[Correctness]:
    runner = _runner(context, request.artifacts)
    reference = runner.model.reference()
    stepper = Stepper(runner, reference)
    calls = [stepper.check(runner.workload.inputs, number) for number in (1, 2)]
    if error := next((call.exception for call in calls if call.exception), None):
        raise error
    runner.compiled.facts()  # it raises if nothing was compiled, and only eager was judged
    checks = [check for call in calls for check in call.checks]
    result = result_of_checks(checks)
    if result.status == "unverified" and stepper.why_other_draws:
        result.reason = f"{result.reason}; {stepper.why_other_draws}"
    correctness = Correctness(error=result.error, reference=reference.name, outputs=checks)
    return PassResult(correctness, status=status_of(result.status, result.reason))


def run_steps(
    context: WorkerContext, request: requests.RunSteps
) -> tuple[PassResult[ConsecutiveSteps], list[OutputCheck]]:
    runner = _runner(context, request.artifacts)
    module, effects = runner.workload.module, runner.workload.effects
    # A path's own `reset` knows nothing of the optimiser.
    moved = [name for name, _ in module.named_parameters() if runner.workload.train]
    start = Checkpoint(module, moved)
    judge_every_buffer(runner)
    try:
        steps = _Steps(runner, request)
        return steps.run(), steps.wrong
    finally:
        runner.workload.effects = effects
        start.restore()


def judge_every_buffer(runner: Runner) -> None:
    if runner.compiled.uses_the_modules_data:
        workload = runner.workload
        state = dict.fromkeys([*workload.effects.state, *every_buffer(workload.module)])
        workload.effects = replace(workload.effects, state=tuple(state))


def calls_of_steps(model: LoadedModel, in_full: bool, notices: list[Notice]) -> list[Inputs]:
    """Unless steps were asked for, none that would make the path compile again."""
    workload = model.workload
    seed_everything(model.case.seed)
    calls, example = model.listed_calls(), input_signature(workload, workload.inputs)
    if not in_full:
        calls = [call for call in calls if input_signature(workload, call) == example]
    elif not all(_fits(workload.module, call) for call in calls):
        notices.append(notice("steps-on-example"))
        calls = []
    return calls or [workload.inputs]


def _runner(context: WorkerContext, artifacts: Artifacts) -> Runner:
    runner = context.find(Runner) or start_runner(context, artifacts)
    runner.compiled.reset()
    return runner


def _fits(module: nn.Module, inputs: Inputs) -> bool:
    """A file has one `calls()`, and may have several models."""
    try:
        inspect.signature(module.forward).bind(*inputs.args, **inputs.kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


class _Steps:
    def __init__(self, runner: Runner, request: requests.RunSteps) -> None:
        self._runner, self._request = runner, request
        self._reference = reference = runner.model.reference()
        self._stepper = Stepper(runner, reference)
        self._record = ConsecutiveSteps(steps_compared=0)
        self._found = PassResult(self._record)
        # The checks that failed in the first bad step.
        self.wrong: list[OutputCheck] = []
        self._optimiser = None
        if request.in_full and runner.workload.train:
            if runner.compiled.uses_the_modules_data:
                self._optimiser = StockOptimiser(read_slots(runner.workload.module))
            else:
                self._found.notices.append(notice("weights-fixed"))
        self._free: list[FreeRun] = []
        if request.in_full:
            roundings = (None, reference.autocast or runner.target.dtype)
            self._free = [FreeRun(self._stepper, bool(self._optimiser), to) for to in roundings]
        else:
            self._no_drift("it is measured with --steps")

    def run(self) -> PassResult[ConsecutiveSteps]:
        record, request, notices = self._record, self._request, self._found.notices
        end, unjudged = time.monotonic() + _SECONDS, list[str]()
        calls = calls_of_steps(self._runner.model, request.in_full, notices)
        for number, inputs in zip(range(1, request.count + 1), itertools.cycle(calls)):
            try:
                call = self._stepper.check(inputs, number, True, not record.first_bad_step)
            except EagerStops as error:
                notices.append(notice("steps-stopped", step=number, why=f"eager raises {error}"))
                break
            if call.result.status == "unsupported":
                notices.append(notice("steps-stopped", step=number, why=call.result.reason))
                break
            record.steps_compared = number
            if call.result.is_finding and not record.first_bad_step:
                self._blame(call, inputs, number)
            elif call.result.status == "unverified" and not self._stepper.why_other_draws:
                unjudged = unjudged[:1] or [str(call.result.reason)]
                record.steps_in_doubt += 1
            is_over = record.first_bad_step or time.monotonic() > end
            if call.exception or (is_over and not request.in_full):
                break
            if self._optimiser:
                self._optimiser.step(call.outcome, read_slots(self._runner.workload.module))
            self._measure_drift(call.outcome, inputs, number)
        notices += [notice("steps-in-doubt", count=record.steps_in_doubt, why=w) for w in unjudged]
        if self._stepper.flips:
            notices.append(notice("steps-flipped", count=self._stepper.flips))
        others = self._stepper.references - {self._reference.name}
        notices += [notice("other-reference", name=name) for name in others]
        return self._found

    def _blame(self, call: CheckedCall, inputs: Inputs, number: int) -> None:
        record, reason = self._record, call.result.reason
        record.first_bad_step = number
        self.wrong = [check for check in call.checks if check.status == "wrong"]
        if self.wrong:
            name, record.first_bad_line = self._stepper.first_wrong(call, inputs, number)
            self.wrong.sort(key=lambda check: check.name != name)
            more = f" (and {len(self.wrong) - 1} more)" if self.wrong[1:] else ""
            record.first_bad_value, reason = name, f"{name}: {self.wrong[0].reason}{more}"
        self._found.status = status_of(call.result.status, f"at step {number}, {reason}")

    def _measure_drift(self, outcome: Outcome, inputs: Inputs, number: int) -> None:
        record = self._record
        if self._free and self._stepper.why_other_draws:
            self._no_drift(self._stepper.why_other_draws)
        if not self._free:
            return
        try:
            eager, control = (run.step(inputs, number) for run in self._free)
        except Exception as error:
            self._no_drift(f"left to itself, eager raises {describe(error)} at step {number}")
            return
        own = drifting(self._stepper, outcome, bool(self._optimiser))
        record.drift, record.control_drift = distance(own, eager), distance(control, eager)
        if record.drift is None or record.control_drift is None:
            self._no_drift(f"at step {number} the runs are not finite, or differ in shape")
        elif number % -(-self._request.count // _MOST_POINTS) == 0:
            record.drift_by_step.append((number, record.drift, record.control_drift))

    def _no_drift(self, why: str) -> None:
        self._free, self._record.drift, self._record.control_drift = [], None, None
        self._found.missing |= dict.fromkeys(("drift", "control_drift"), why)
