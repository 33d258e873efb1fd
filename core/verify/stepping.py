"""Judges a call from the state that the path itself has reached, so that errors never add up."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from crosspath.base.errors import describe
from crosspath.models.workload import snapshot
from crosspath.models.workload.function import takes_a_training_step
from crosspath.models.workload.module_state import Checkpoint, read_slots
from crosspath.models.workload.state_copies import StateCopy, set_aside
from crosspath.models.workload.training import GRADIENT, watching_gradients
from crosspath.models.workload.tree import leaves
from crosspath.models.workload.workload import Inputs, Outcome
from crosspath.records.checks import OutputCheck, are_off_in_value
from crosspath.verify import oracle
from crosspath.verify.check_call import CheckedCall, CompiledWorkload, check_call, result_of_checks
from crosspath.verify.draws import SameDraws
from crosspath.verify.judge import FLOORS, Expected, judge
from crosspath.verify.provenance import Lines
from crosspath.verify.reference import Reference

# By symmetry, a path as good as eager loses to it on a flip at most half the time.
_MOST_RETRIES = 20
# A fault gives the same error each time, and flips do not.
_STEADY_RETRIES, _STEADY_WITHIN = 6, 1.1
_LEAST_NUDGE = 1e-4
# A compiled Adam works out 1 - beta**step in float32, which leaves its update about this many
# times less exact than a float32 op.
_UPDATE_SLACK = 10


class EagerStops(Exception):
    """Eager raises on this step, so there is nothing to compare with."""


class Stepper:
    def __init__(self, subject: CompiledWorkload, reference: Reference) -> None:
        self.subject, self._reference = subject, reference
        self.workload, self._target = subject.workload, subject.target
        self._is_function = takes_a_training_step(self.workload.module)
        self._is_live = subject.compiled.uses_the_modules_data
        trains = self.workload.train or self._is_function
        self._can_retry = trains and self._is_live and bool(trained_weights(self.workload.module))
        # Whether eager differs from run to run. A seed may not be all that it takes to end that.
        self._varies = bool(reference.expected(1).random)
        self._draws = SameDraws(self._target.device)
        # For a path that keeps its state to itself, what its next call starts from.
        self._carried: StateCopy | None = None
        # Of the latest call: what it started from, and why it had other random numbers than eager.
        self._start: StateCopy
        self.why_other_draws: str | None = None
        # How many calls were wrong, and then right from nudged weights.
        self.flips = 0
        self.references = set[str]()

    def check(
        self, inputs: Inputs, number: int, is_made_up: bool = False, makes_sure: bool = True
    ) -> CheckedCall:
        """The path is left as this one call leaves it. Without `makes_sure`, wrong is wrong."""
        before = self._checkpoint() if makes_sure and self._can_retry else None
        call = self._check(inputs, number, is_made_up, makes_sure)
        if before and call.result.status == "wrong" and are_off_in_value(call.checks):
            after, start = self._checkpoint(), self._start
            wrong = {check.name for check in call.checks if check.status == "wrong"}
            cleared = self._retry(before, inputs, number, wrong)
            after.restore()
            self._start = start
            call.checks = [cleared.get(check.name, check) for check in call.checks]
            call.result = result_of_checks(call.checks)
            self.flips += call.result.status != "wrong"
        return call

    @contextlib.contextmanager
    def conditions(self, number: int, given: Outcome | None = None) -> Iterator[dict[str, Tensor]]:
        """For any run of that step. It gives a step function's gradients."""
        with contextlib.ExitStack() as stack:
            if self._target.same_draws:
                stack.enter_context(self._draws.seeded(number))
            weights = trained_weights(self.workload.module) if self._is_function else {}
            yield stack.enter_context(watching_gradients(weights, given or {}))

    def first_wrong(self, call: CheckedCall, inputs: Inputs, number: int) -> tuple[str, str | None]:
        """Of the latest call's wrong values, the one that eager makes first, and its line.

        A gradient's is the line that first uses its tensor.
        """
        lines, workload = Lines(), self.workload
        with set_aside(workload):
            self._start.install(workload)
            given = inputs.fresh()
            with self.conditions(number), lines:
                output = workload.step(workload.module, given, self._target.mixed_precision())
            values = dict(workload.observe(output, given))
            sources = workload.trainable(given) or {
                GRADIENT + name: weight for name, weight in trained_weights(workload.module).items()
            }
            found = {}
            for name in (check.name for check in call.checks if check.status == "wrong"):
                if name in sources:
                    used = lines.first_read(sources[name])
                    found[name] = lines.backward_starts, -used.ops, used.line
                elif isinstance(value := values.get(name), Tensor):
                    written = lines.last_written(value)
                    found[name] = written.ops, 0, written.line
                else:
                    found[name] = 0, 0, None
        first = min(found, key=lambda name: found[name][:2])
        return first, found[first][2]

    def judge_anew(self, call: CheckedCall, inputs: Inputs, number: int) -> list[OutputCheck]:
        """The latest call, against an eager that the caller has changed."""
        expected = self._expect(self._start, inputs, number, call.outcome)
        return judge(call.outcome, expected, self.subject.tolerance, number)

    def _check(
        self, inputs: Inputs, number: int, is_made_up: bool, makes_sure: bool
    ) -> CheckedCall:
        start = self._start = self._carried or StateCopy.of(self.workload)
        # An optimiser is judged on the path's own gradients, which are judged by themselves.
        # Otherwise eager goes first, since a step that it refuses can end a GPU's context.
        known = None if self._is_function else self._expect(start, inputs, number, {})
        eagers_log = self._draws.log
        if known and known.raises:
            raise EagerStops(known.raises)

        def expected_of(outcome: Outcome) -> Expected:
            nonlocal known
            paths_log = self._draws.log
            known = known or self._expect(start, inputs, number, outcome)
            self._note_draws(paths_log == (self._draws.log if self._is_function else eagers_log))
            if self.why_other_draws:
                example = self._reference.expected(1)
                known.random = example.random | (known.eager.keys() - example.eager.keys())
                known.random_shapes = example.random_shapes
            elif makes_sure and outcome and self._needs_more(outcome, known, number):
                known = self._expect(start, inputs, number, outcome, in_full=True)
            return known

        during = self.conditions(number)
        call = check_call(
            self.subject, inputs, expected_of, number=number, is_made_up=is_made_up, during=during
        )
        if call.result.raised:
            raise EagerStops(known and known.raises)
        if self._carried:
            _overwrite(self._carried, call.outcome)
        return call

    def _needs_more(self, outcome: Outcome, expected: Expected, number: int) -> bool:
        """Near-ties and eager's reruns are slow, so they wait until something is wrong."""
        checks = judge(outcome, expected, self.subject.tolerance, number)
        retry_decides = self._can_retry and are_off_in_value(checks) and not self._varies
        return any(check.status == "wrong" for check in checks) and not retry_decides

    def _note_draws(self, are_alike: bool) -> None:
        self.why_other_draws = None
        if self._reference.draws_random and not self._target.same_draws:
            self.why_other_draws = "this path draws its own random numbers"
        elif self._draws.beyond:
            self.why_other_draws = f"what {self._draws.beyond} draws cannot be made the same"
        elif not are_alike:
            self.why_other_draws = "compiled, it makes other random draws than eager"

    def _expect(
        self, start: StateCopy, inputs: Inputs, number: int, got: Outcome, in_full: bool = False
    ) -> Expected:
        """In full, it also finds near-ties, and what differs between eager's own runs."""
        workload = self.workload

        def load(dtype: torch.dtype | None) -> list[Inputs]:
            oracle.require_room(workload, self._target, dtype)
            start.install(workload, dtype)
            return [snapshot.cast_values(inputs.fresh(), dtype)]

        plan = oracle.Plan(workload, self._target, load, self._reference.autocast)
        plan = replace(plan, around=lambda _: self.conditions(number, got))
        reruns = oracle.RUNS_IF_RANDOM if in_full and self._varies else 0
        try:
            with set_aside(workload):
                runs = [oracle.run(plan)]
                if not self._is_live:
                    self._carried = StateCopy.of(workload)
                runs += [oracle.run(plan) for _ in range(reruns)]
                name, (expected,) = oracle.expect(plan, runs, decides=in_full)
        except Exception as error:
            raise EagerStops(describe(error)) from error
        self.references.add(name)
        if self._is_function and not expected.raises:
            expected.scales |= _scales_of_updates(start, expected.truth)
        return expected

    def _checkpoint(self) -> Checkpoint:
        module, effects = self.workload.module, self.workload.effects
        weights = [name.removeprefix("self.") for name in trained_weights(module)]
        return Checkpoint(module, [*effects.state, *effects.python_state, *weights])

    def _retry(
        self, before: Checkpoint, inputs: Inputs, number: int, wrong: set[str]
    ) -> dict[str, OutputCheck]:
        """The values that are right from nudged weights.

        A ReLU's input within rounding of zero flips a gradient, and so does a tie in a maximum.
        That is an accident of the exact weights, and a fault is not.
        """
        cleared: dict[str, OutputCheck] = {}
        errors: list[float] = []
        size = max(_LEAST_NUDGE, FLOORS[self._reference.autocast or self._target.dtype])
        for attempt in range(_MOST_RETRIES):
            before.restore()
            nudge(list(trained_weights(self.workload.module).values()), size, attempt)
            again = [c for c in self._check(inputs, number, False, False).checks if c.name in wrong]
            cleared |= {check.name: check for check in again if check.status == "ok"}
            errors.append(
                max((c.rms_error or 0 for c in again if c.name not in cleared), default=0)
            )
            is_steady = len(errors) >= _STEADY_RETRIES and max(errors) <= _STEADY_WITHIN * min(
                errors
            )
            if cleared.keys() == wrong or is_steady:
                break
        return cleared


def trained_weights(module: nn.Module) -> dict[str, Tensor]:
    return {f"self.{name}": p for name, p in module.named_parameters() if p.requires_grad}


def nudge(values: list[Tensor], size: float, seed: int) -> None:
    """Each element goes up or down by that share of itself."""
    noise = torch.Generator().manual_seed(seed)
    for value in values:
        signs = torch.randint(2, value.shape, generator=noise).to(value.device) * 2 - 1
        value.add_(value * signs, alpha=size)


def every_buffer(module: nn.Module) -> tuple[str, ...]:
    """One that rests in the first two calls may change in a later one."""
    buffers = {id(buffer) for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)}
    return tuple(name for name, value in read_slots(module).items() if id(value) in buffers)


def _overwrite(state: StateCopy, outcome: Outcome) -> None:
    for slot, value in state.slots.items():
        for name, leaf in leaves(value, f"self.{slot}"):
            if isinstance(got := outcome.get(name), Tensor) and got.shape == leaf.shape:
                leaf.copy_(got)


def _scales_of_updates(start: StateCopy, truth: Outcome) -> dict[str, float]:
    """For a weight that is mostly its latest update, as a bias that starts at zero is."""
    scales = {}
    for slot, before in start.slots.items():
        after = truth.get(f"self.{slot}")
        if isinstance(before, nn.Parameter) and isinstance(after, Tensor):
            update = _UPDATE_SLACK * float((after - before.cpu()).norm())
            if update > float(after.norm()):
                scales[f"self.{slot}"] = update / after.numel() ** 0.5
    return scales
