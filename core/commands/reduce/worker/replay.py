"""Makes the calls that showed a fault again, on the whole model, with one thing changed."""

import contextlib
import itertools
from dataclasses import replace
from typing import Any

from crosspath.base.errors import NotMeasured, reason_for
from crosspath.commands.reduce.records import Fault, Witness
from crosspath.commands.reduce.worker.stages import fails_alike
from crosspath.models.workload.module_state import read_slots
from crosspath.models.workload.training import GRADIENT, StockOptimiser
from crosspath.models.workload.workload import Inputs
from crosspath.paths.contract import CannotTell, CompilerStage
from crosspath.records.checks import OutputCheck
from crosspath.verify.check_call import CheckedCall, check_call
from crosspath.verify.devices import still_works
from crosspath.verify.own_backward import check_own_backward
from crosspath.verify.stepping import Stepper
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel, Runner
from crosspath.worker.steps import calls_of_steps, judge_every_buffer
from crosspath.worker.trials import load_trial


class Replay:
    """On a copy of the model as it was built."""

    def __init__(self, context: WorkerContext, same_draws: bool, **settings: Any) -> None:
        fault = self.fault = context.get(Fault)
        model = self.model = LoadedModel(context, fault.artifacts)
        options = model.target.compile_options | settings
        model.target = replace(model.target, same_draws=same_draws, compile_options=options)
        calls = [load_trial(fault.trial)[0] if fault.trial else model.workload.inputs]
        calls = calls_of_steps(model, fault.steps_in_full, []) if fault.by_steps else calls
        self.calls = list(itertools.islice(itertools.cycle(calls), fault.calls))
        # The first call that went wrong, or else the last.
        self.step, self.call = 1, CheckedCall()
        self.stepper: Stepper | None = None

    @property
    def inputs(self) -> Inputs:
        return self.calls[self.step - 1]

    @property
    def wrong(self) -> list[OutputCheck]:
        return [check for check in self.call.checks if check.status == "wrong"]

    def run(self, stage: CompilerStage | None = None) -> "Replay":
        """Up to the end of that stage, or else on the path itself."""
        try:
            runner = Runner(self.model, stage.prepare if stage else None)
            with contextlib.closing(runner.compiled):
                self._send(runner)
                if not self.call.exception:
                    runner.compiled.facts()  # it raises if nothing was compiled
        except Exception as error:
            if not still_works(self.model.target.device):
                raise
            self.call = CheckedCall(exception=error)
        return self

    def shows_fault(self, witness: Witness | None = None) -> bool:
        """False only if what was wrong for the witness was judged, and is right."""
        if (error := self.call.exception) and not self.call.result.raised:
            if fails_alike(self.fault, error):
                return True
            said = isinstance(error, CannotTell | NotMeasured)
            raise CannotTell(str(error) if said else f"checking it raised {reason_for(error)}")
        if self.fault.status != "wrong" or self.call.result.raised:
            return False
        if witness is None:
            return bool(self.wrong)
        sought = {check.name for check in witness.checks if check.status == "wrong"}
        # A stage that has no backward pass gives no gradients.
        lacking = {name for name in sought if GRADIENT in name} - self.call.outcome.keys()
        judged = [
            c for c in self.call.checks if self.fault.by_own_backward or c.name not in lacking
        ]
        if sought & {check.name for check in judged if check.status == "wrong"}:
            return True
        if unjudged := sought - {check.name for check in judged if check.status == "ok"}:
            raise CannotTell(f"{min(unjudged)} cannot be judged there")
        if self.step < witness.step:
            raise CannotTell(f"something else is wrong there at step {self.step}")
        return False

    def _send(self, runner: Runner) -> None:
        fault, reference, module = self.fault, self.model.reference(), runner.workload.module
        if fault.by_own_backward:
            self.call = CheckedCall(checks=check_own_backward(runner))
            return
        of_trial = load_trial(fault.trial)[1] if fault.trial else None
        if not ((of_trial or reference.expected(1)).raises or self.model.case.quantize):
            self.stepper = Stepper(runner, reference)
        optimiser = None
        if fault.by_steps:
            judge_every_buffer(runner)
            if fault.steps_in_full and runner.workload.train:
                is_live = runner.compiled.uses_the_modules_data
                optimiser = StockOptimiser(read_slots(module)) if is_live else None
        for number, inputs in enumerate(self.calls, 1):
            if self.stepper:
                call = self.stepper.check(inputs, number)
            else:
                call = check_call(runner, inputs, of_trial or reference.expected(number))
            self.step, self.call = number, call
            if call.exception or any(check.name in call.outcome for check in self.wrong):
                return
            if optimiser:
                optimiser.step(call.outcome, read_slots(module))
