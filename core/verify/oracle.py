"""Works out what each call should give, by running eager at the dtype and in float64."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_high
from typing import Any, TypeVar

import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError, describe
from crosspath.models.workload import snapshot
from crosspath.models.workload.module_state import Checkpoint, python_numbers
from crosspath.models.workload.training import GRADIENT
from crosspath.models.workload.tree import form
from crosspath.models.workload.workload import Effects, Inputs, Outcome, Workload, to_outcome
from crosspath.paths.contract import Target
from crosspath.runtime import machine
from crosspath.verify.devices import still_works
from crosspath.verify.draws import generator_states
from crosspath.verify.judge import FLOORS, Expected, Tolerance, judge
from crosspath.verify.near_ties import Perturbation
from crosspath.verify.provenance import Precisions, noting_autocast
from crosspath.verify.reference import Reference
from crosspath.verify.side_effects import find_effects

# A few random bits can agree by chance, so a model that draws any is run this often.
RUNS_IF_RANDOM = 8
_PERTURBATIONS = 3
_NEARLY_ZERO = 1e-5
# Eager is not this many times a dtype's floor off, if it really computes in that dtype.
_FAR = 10
# A change below this share of the nudge is no flip.
_SAME_WITHIN = 0.01
_SKIPS_PADDING = (
    "in eager alone, nn.TransformerEncoder gives zeros for padding, unless it is built with "
    "enable_nested_tensor=False"
)
Results = TypeVar("Results")


@dataclass(frozen=True)
class Plan:
    """The calls that eager is to make, and what they start from."""

    workload: Workload
    target: Target
    # Puts the starting data in the module, upcast if it is given a dtype. It returns the calls.
    load: Callable[[torch.dtype | None], list[Inputs]]
    # The half type to which the model autocasts, if it does.
    autocast: str | None = None
    # Entered for each call, by its index. It may give further values to judge.
    around: Callable[[int], AbstractContextManager[Any]] = lambda index: contextlib.nullcontext()

    def inside(self, outer: Callable[[], AbstractContextManager[Any]]) -> "Plan":
        @contextlib.contextmanager
        def around(index: int) -> Iterator[Any]:
            with outer(), self.around(index) as further:
                yield further

        return replace(self, around=around)


class Oracle:
    """Runs eager from a snapshot: the first call twice, or the model's sequence of calls."""

    def __init__(self, workload: Workload, file: Path, target: Target) -> None:
        self._workload, self._file, self._target = workload, file, target
        self._sequence = bool(workload.calls)
        self._numbers = python_numbers(workload.module)

    def reference(self) -> Reference:
        workload, target = self._workload, self._target
        workload.effects = Effects()
        plan, errors = self._plan(repeats=2), list[Exception]()
        calls, seen = plan.load(None), list[Expected]()
        generators = generator_states(target.device)
        with noting_autocast(target.device) as halves:
            workload.effects = find_effects(
                workload,
                calls if len(calls) > 1 else calls * 2,
                lambda inputs: seen.append(_call(plan, inputs, errors=errors)),
            )
        draws_random = generators != generator_states(target.device)
        has_float32 = target.autocast or target.dtype in ("float32", "tf32")
        autocast = min(halves, default=None) if has_float32 else None
        is_plain = workload.effects == Effects() and not self._sequence
        is_refused = all(c.raises for c in seen) or (seen[-1].raises and not self._sequence)
        plan = replace(self._plan(repeats=1 if is_plain or is_refused else 2), autocast=autocast)
        if is_refused:
            runs = [[self._refused(plan, seen[0], errors[-1])]]
        else:
            runs = [seen[:1], seen[1:]] if is_plain and not autocast else [run(plan), run(plan)]
            runs += [run(plan) for _ in range(RUNS_IF_RANDOM - 2 if draws_random else 0)]
        name, expected = expect(plan, runs, draws=draws_random)
        _explain(plan, expected)
        draws_random &= any(call.random for call in expected)
        return Reference(
            name, workload.effects, expected, autocast=autocast, draws_random=draws_random
        )

    def on_other_inputs(
        self, others: Sequence[Inputs], example: Reference, on_call: Callable[[int], None]
    ) -> list[Expected]:
        """`on_call` is told which of `others` is about to run, in case that ends the process."""
        workload, first = self._workload, example.calls[0]

        # Each call leaves the state as it found it, so one upcast copy serves all their runs.
        @functools.lru_cache(maxsize=1)
        def loaded(dtype: torch.dtype | None) -> list[Inputs]:
            self._load(dtype, others)
            return workload.calls

        def around(index: int) -> AbstractContextManager[None]:
            on_call(index)
            changing = workload.effects.state + workload.effects.python_state
            return _restoring(Checkpoint(workload.module, changing))

        def load(dtype: torch.dtype | None) -> list[Inputs]:
            return [inputs.fresh() for inputs in loaded(dtype)]

        plan = Plan(workload, self._target, load, example.autocast, around)
        calls = expect(plan, [run(plan)], first.decides)[1]
        for call in calls:
            call.random, call.random_shapes = first.random, first.random_shapes
        return calls

    def _plan(self, repeats: int) -> Plan:
        workload = self._workload

        def load(dtype: torch.dtype | None) -> list[Inputs]:
            self._load(dtype)
            if self._sequence:
                return [inputs.fresh() for inputs in workload.calls]
            if workload.effects.objects:
                return [workload.inputs.fresh() for _ in range(repeats)]
            return [workload.inputs.fresh()] * repeats

        return Plan(workload, self._target, load)

    def _refused(self, plan: Plan, first: Expected, error: Exception) -> Expected:
        """If only the inputs' values are at fault, a compiled path has to refuse them too."""
        self._load(None)
        harmless = self._workload.inputs.fresh()
        for tensor in harmless.tensors():
            tensor.data = torch.full_like(tensor, 0.5 if tensor.is_floating_point() else 0)
        if self._sequence or not first.raises or _call(plan, harmless).raises:
            raise error
        return first

    def _load(self, upcast_to: torch.dtype | None, calls: Sequence[Inputs] = ()) -> None:
        workload = self._workload
        snapshot.load_snapshot(workload, self._file, str(self._target.device))
        for put_back in self._numbers:
            put_back()
        workload.calls = [inputs.fresh() for inputs in calls] or workload.calls
        if upcast_to:
            require_room(workload, self._target, upcast_to)
            snapshot.cast(workload, upcast_to)


def run(plan: Plan, upcast_to: torch.dtype | None = None) -> list[Expected]:
    calls = plan.load(upcast_to)
    precisions = Precisions() if plan.autocast and not upcast_to else None
    with _default_dtype(upcast_to or torch.get_default_dtype()):
        return [
            _call(plan, inputs, index, not upcast_to, precisions)
            for index, inputs in enumerate(calls)
        ]


def expect(
    plan: Plan, runs: list[list[Expected]], decides: bool = True, draws: bool = True
) -> tuple[str, list[Expected]]:
    """The reference's name, and the first of eager's `runs` with all else that the judge needs."""

    def run_in(dtype: torch.dtype) -> list[Expected] | str:
        try:
            truth = run(plan, dtype)
        except MemoryError as error:
            return describe(error)
        pairs = zip(truth, calls, strict=True)
        return next((t.raises for t, e in pairs if t.raises and not e.raises), truth)

    calls, tolerance = runs[0], Tolerance(plan.target.dtype)
    name, upcast, truth = in_the_widest_dtype(run_in, calls, plan.target.dtype)
    for call, exact in zip(calls, truth, strict=True):
        call.truth, call.scales = exact.eager, _scales_for_zero_gradients(exact.eager)
        if plan.autocast:
            _doubt_float32(call, plan.autocast)
    for rerun in runs[1:]:
        for call, again in zip(calls, rerun, strict=True):
            _require_same_room(call, again)
            itself = Expected(call.eager, call.eager, scales=call.scales, dtypes=call.dtypes)
            checks = judge(again.eager, itself, tolerance, 1)
            differing = {check.name for check in checks if check.status != "ok"}
            if differing and not draws:
                differing -= _within_rounding(again.eager, call, tolerance)
            call.random |= differing
            call.random_shapes |= {
                n for n, v in call.eager.items() if form(v) != form(again.eager.get(n))
            }
    if decides:
        _find_near_ties(plan, calls, upcast)
    return name, calls


def _require_same_room(*runs: Expected) -> None:
    """Runs that differ by the memory that was free would otherwise be taken for random."""
    if len({(each.raises or "").startswith(torch.OutOfMemoryError.__name__) for each in runs}) > 1:
        raise CrosspathError(
            "eager ran out of memory in one of two runs of the same call.",
            "Stop other work on the device, or make the inputs smaller.",
        )


def _within_rounding(again: Outcome, call: Expected, tolerance: Tolerance) -> set[str]:
    """A GPU's libraries may round a second run otherwise, which depth takes past the floor."""
    exact = Expected(call.eager, call.truth, scales=call.scales, dtypes=call.dtypes)
    return {
        check.name
        for check in judge(again, exact, tolerance, 1)
        if check.status == "ok" and check.rms_error is not None
        if check.rms_error <= _FAR * FLOORS[call.dtypes.get(check.name, tolerance.dtype)]
    }


def require_room(workload: Workload, target: Target, dtype: torch.dtype | None) -> None:
    is_upcast_here = dtype and not target.on_gpu
    if is_upcast_here and snapshot.data_bytes(workload, dtype) > machine.available_memory():
        raise MemoryError("the upcast weights do not fit in memory")


def _call(
    plan: Plan,
    inputs: Inputs,
    index: int = 0,
    mixed: bool = True,
    precisions: Precisions | None = None,
    errors: list[Exception] | None = None,
) -> Expected:
    workload, target = plan.workload, plan.target
    autocast = target.mixed_precision() if mixed else contextlib.nullcontext()
    try:
        with plan.around(index) as further:
            with precisions or contextlib.nullcontext():
                output = workload.step(workload.module, inputs, autocast)
            observed = [*workload.observe(output, inputs), *(further or {}).items()]
            outcome, shared = to_outcome(observed), workload.shared_memory(output, inputs)
    except CrosspathError:
        raise
    except Exception as error:
        if not still_works(target.device):
            raise
        if errors is not None:
            errors.append(error)
        return Expected({}, {}, raises=describe(error))
    expected = Expected(outcome, outcome, shared_memory=shared)
    if precisions:
        wide = "float32" if target.autocast else target.dtype
        expected.dtypes = {
            name: precisions.lowest(value) or wide
            for name, value in observed
            if isinstance(value, Tensor)
        }
        numbers = outcome.keys() - expected.dtypes.keys()
        expected.dtypes |= dict.fromkeys(numbers, plan.autocast or wide)
    return expected


def _doubt_float32(call: Expected, half: str) -> None:
    """Half precision can get into a value unseen, as through a kernel of the user's own."""
    for name, dtype in call.dtypes.items():
        eager, truth = call.eager.get(name), call.truth.get(name)
        if isinstance(eager, Tensor) and isinstance(truth, Tensor) and eager.shape == truth.shape:
            exact = truth.real.double()
            is_far = (eager.real.double() - exact).norm() > _FAR * FLOORS[dtype] * exact.norm()
            if is_far and FLOORS[dtype] < FLOORS[half]:
                call.dtypes[name] = half


def _find_near_ties(plan: Plan, calls: list[Expected], upcast: torch.dtype | None) -> None:
    dtype = plan.autocast or plan.target.dtype
    size = Tolerance(dtype).multiple * FLOORS[dtype]
    for seed, sign in itertools.product(range(_PERTURBATIONS), (1, -1)):
        perturbation = Perturbation(sign * size, seed)
        nudged_run = run(plan.inside(lambda: perturbation), upcast)  # noqa: B023
        if not perturbation.decided:
            return
        for call, nudged in zip(calls, nudged_run, strict=True):
            call.decides = True
            call.flips_at = call.flips_at or next(iter(perturbation.flipped_at), None)
            _mark_changes(call, nudged.eager, size)


def _explain(plan: Plan, calls: list[Expected]) -> None:
    """Runs eager with each known reason why a traced model may differ put in."""
    workload, causes = plan.workload, dict[str, Callable[[], AbstractContextManager[Any]]]()
    if frozen := workload.effects.python_state:
        cause = f"self.{frozen[0]} is Python state, which an exported graph freezes"
        causes[cause] = lambda: _restoring(Checkpoint(workload.module, frozen))
    if _may_skip_padding(workload):
        causes[_SKIPS_PADDING] = _without_fast_path
    for cause, around in causes.items():
        for call, found in zip(calls, run(plan.inside(around)), strict=True):
            call.explanations[cause] = found.eager


def in_the_widest_dtype(
    run_in: Callable[[torch.dtype], Results | str], eager: Results, own: str
) -> tuple[str, torch.dtype | None, Results]:
    """The reference's name, dtype and results. `run_in` gives results, or why it cannot."""
    is_half, why = own in ("float16", "bfloat16"), ""
    for dtype in (torch.float64, torch.float32) if is_half else (torch.float64,):
        if not isinstance(truth := run_in(dtype), str):
            return str(dtype).removeprefix("torch.") + why, dtype, truth
        why = why or f" (float64 could not run: {truth})"
    return f"eager in {own}{why}", None, eager


def _mark_changes(call: Expected, nudged: Outcome, size: float) -> None:
    for name, truth in call.truth.items():
        value = nudged.get(name)
        if not (
            isinstance(truth, Tensor) and isinstance(value, Tensor) and value.shape == truth.shape
        ):
            continue
        changed = value != truth
        if truth.is_floating_point() and truth.element_size() > 1 and truth.numel():
            jump = (value - truth).abs().nan_to_num(0, 0, 0)
            changed = jump > _SAME_WITHIN * size * truth.abs().nan_to_num(0, 0, 0).mean()
            call.jumps[name] = max(call.jumps.get(name, 0), float(jump.max()))
        if changed.any():
            call.near_ties[name] = changed | call.near_ties.get(name, False)


def _may_skip_padding(workload: Workload) -> bool:
    encoders = (m for m in workload.module.modules() if isinstance(m, torch.nn.TransformerEncoder))
    return any(getattr(m, "use_nested_tensor", False) and not m.training for m in encoders)


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextlib.contextmanager
def _restoring(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    finally:
        checkpoint.restore()


def _scales_for_zero_gradients(truth: Outcome) -> dict[str, float]:
    """Some are zero in theory, as a key's bias's is. They are judged by the size of the others."""
    sizes = {
        name: float(value.norm()) / value.numel() ** 0.5
        for name, value in truth.items()
        if name.startswith(GRADIENT) and isinstance(value, Tensor) and value.numel()
    }
    typical = median_high([size for size in sizes.values() if size] or [0.0])
    return {name: typical for name, size in sizes.items() if size < _NEARLY_ZERO * typical}


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
