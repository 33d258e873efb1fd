"""How far a path's run moves from eager's, when each goes on from its own results."""

import math

import torch
from torch import Tensor

from crosspath.models.workload.function import takes_a_training_step
from crosspath.models.workload.module_state import read_slots
from crosspath.models.workload.state_copies import StateCopy, set_aside
from crosspath.models.workload.training import StockOptimiser
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Inputs, Outcome, to_outcome
from crosspath.verify.stepping import Stepper, nudge, trained_weights


class FreeRun:
    """Eager, on data of its own. The control starts with each weight off by one rounding."""

    def __init__(self, stepper: Stepper, optimises: bool, rounded_to: str | None = None) -> None:
        self._stepper, self._state = stepper, StateCopy.of(stepper.workload)
        # What the nudge itself did to each weight, which is no drift.
        self._offsets: dict[str, Tensor] = {}
        if rounded_to:
            distinct = {id(t): t for t in tensors(self._state.slots) if t.requires_grad}
            nudge(list(distinct.values()), _one_rounding(rounded_to), 0)
            for name, weight in trained_weights(stepper.workload.module).items():
                self._offsets[name] = (self._state.slots[name.removeprefix("self.")] - weight).cpu()
        self._optimiser = StockOptimiser(self._state.slots) if optimises else None

    def step(self, inputs: Inputs, number: int) -> Outcome:
        """What to measure the drift on."""
        workload, target = self._stepper.workload, self._stepper.subject.target
        with set_aside(workload):
            self._state.install(workload)
            given = inputs.fresh()
            with self._stepper.conditions(number):
                output = workload.step(workload.module, given, target.mixed_precision())
            outcome = to_outcome(workload.observe(output, given))
            if self._optimiser:
                self._optimiser.step(outcome, read_slots(workload.module))
            self._state = StateCopy.of(workload)
            values = drifting(self._stepper, outcome, bool(self._optimiser))
        for name, value in values.items():
            if name in self._offsets and isinstance(value, Tensor):
                values[name] = value.double() - self._offsets[name]
        return values


def drifting(stepper: Stepper, outcome: Outcome, optimises: bool) -> Outcome:
    """The weights if they are trained, or else all that the call gave."""
    module = stepper.workload.module
    if optimises or takes_a_training_step(module):
        return to_outcome(list(trained_weights(module).items())) or outcome
    return outcome


def distance(values: Outcome, eager: Outcome) -> float | None:
    """Relative to eager's size, over all the floats together. None if that is not finite."""
    apart = size = 0.0
    for name, truth in eager.items():
        value = values.get(name)
        if isinstance(truth, Tensor) and isinstance(value, Tensor) and truth.is_floating_point():
            if value.shape != truth.shape:
                return None
            apart += float((value.double() - truth.double()).square().sum())
            size += float(truth.double().square().sum())
    return math.sqrt(apart / (size or 1)) if math.isfinite(apart + size) else None


def _one_rounding(dtype: str) -> float:
    return torch.finfo(torch.float16 if dtype == "tf32" else getattr(torch, dtype)).eps
