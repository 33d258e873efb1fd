"""Works out what each call should give, by running eager at the dtype and in float64."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median_high
from typing import Any, TypeVar

import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError, describe
from crosspath.models.workload import snapshot
from crosspath.models.workload.module_state import Checkpoint
from crosspath.models.workload.training import GRADIENT
from crosspath.models.workload.tree import form
from crosspath.models.workload.workload import Effects, Inputs, Outcome, Workload, to_outcome
from crosspath.paths.contract import Target
from crosspath.runtime import machine
from crosspath.verify.devices import still_works
from crosspath.verify.judge import FLOORS, Expected, Tolerance, judge
from crosspath.verify.near_ties import Perturbation
from crosspath.verify.reference import Reference
from crosspath.verify.side_effects import find_effects

# A few random bits can agree by chance, so a model that draws any is run this often.
_RUNS_IF_RANDOM = 8
_PERTURBATIONS = 3
_NEARLY_ZERO = 1e-5
# A change below this share of the nudge is no flip.
_SAME_WITHIN = 0.01
_SKIPS_PADDING = (
    "in eager alone, nn.TransformerEncoder gives zeros for padding, unless it is built with "
    "enable_nested_tensor=False"
)
Results = TypeVar("Results")


class Oracle:
    """Runs eager from a snapshot: the first call twice, or the model's sequence of calls."""

    def __init__(self, workload: Workload, file: Path, target: Target) -> None:
        self._workload, self._file, self._target = workload, file, target
        self._sequence = bool(workload.calls)
        self._repeats = 2
        # If set, these are the calls, and each starts from the state in the snapshot.
        self._others: Sequence[Inputs] = ()
        self._on_call: Callable[[int], None] = lambda index: None
        self._upcast_to: torch.dtype | None = None

    def reference(self) -> Reference:
        name, calls = self._expected(self._eager_runs())
        self._explain(calls)
        return Reference(name, self._workload.effects, calls)

    def on_other_inputs(
        self, others: Sequence[Inputs], example: Reference, on_call: Callable[[int], None]
    ) -> list[Expected]:
        """`on_call` is told which of `others` is about to run, in case that ends the process."""
        self._others, self._on_call, first = others, on_call, example.calls[0]
        calls = self._expected([self._run()], first.decides)[1]
        for call in calls:
            call.random, call.random_shapes = first.random, first.random_shapes
        return calls

    def _expected(
        self, runs: list[list[Expected]], decides: bool = True
    ) -> tuple[str, list[Expected]]:
        calls, tolerance = runs[0], Tolerance(self._target.dtype)
        name, upcast, truth = self._truth(calls)
        for call, exact in zip(calls, truth, strict=True):
            call.truth, call.scales = exact.eager, _scales_for_zero_gradients(exact.eager)
        for rerun in runs[1:]:
            for call, again in zip(calls, rerun, strict=True):
                checks = judge(
                    again.eager, Expected(call.eager, call.eager, scales=call.scales), tolerance, 1
                )
                call.random |= {check.name for check in checks if check.status != "ok"}
                call.random_shapes |= {
                    n for n, v in call.eager.items() if form(v) != form(again.eager.get(n))
                }
        if decides:
            self._find_near_ties(calls, upcast)
        return name, calls

    def _eager_runs(self) -> list[list[Expected]]:
        workload = self._workload
        workload.effects = Effects()
        self._load()
        rng_before = self._rng_state()
        seen: list[Expected] = []
        calls = self._calls()
        watched = calls if len(calls) > 1 else calls * 2
        workload.effects = find_effects(workload, watched, lambda c: seen.append(self._call(c)))
        draws_random = not rng_before.equal(self._rng_state())
        if all(call.raises for call in seen) or (seen[-1].raises and not self._sequence):
            return self._refused(seen[0], self._error)
        if workload.effects == Effects() and not self._sequence:
            self._repeats = 1
            runs = [seen[:1], seen[1:]]
        else:
            runs = [self._run(), self._run()]
        return runs + [self._run() for _ in range(_RUNS_IF_RANDOM - 2 if draws_random else 0)]

    def _refused(self, first: Expected, error: Exception) -> list[list[Expected]]:
        """If only the inputs' values are at fault, a compiled path has to refuse them too."""
        self._load()
        harmless = self._workload.inputs.fresh()
        for tensor in harmless.tensors():
            tensor.data = torch.full_like(tensor, 0.5 if tensor.is_floating_point() else 0)
        if self._sequence or not first.raises or self._call(harmless).raises:
            raise error
        self._repeats = 1
        return [[first]]

    def _truth(self, eager: list[Expected]) -> tuple[str, torch.dtype | None, list[Expected]]:
        def run_in(dtype: torch.dtype) -> list[Expected] | str:
            try:
                truth = self._run(dtype)
            except MemoryError as error:
                return describe(error)
            pairs = zip(truth, eager, strict=True)
            return next((t.raises for t, e in pairs if t.raises and not e.raises), truth)

        return in_the_widest_dtype(run_in, eager, self._target.dtype)

    def _find_near_ties(self, calls: list[Expected], upcast: torch.dtype | None) -> None:
        tolerance = Tolerance(self._target.dtype)
        size = tolerance.multiple * FLOORS[self._target.dtype]
        for seed, sign in itertools.product(range(_PERTURBATIONS), (1, -1)):
            perturbation = Perturbation(sign * size, seed)
            run = self._run(upcast, lambda: perturbation)  # noqa: B023
            if not perturbation.decided:
                return
            for call, nudged in zip(calls, run, strict=True):
                call.decides = True
                call.flips_at = call.flips_at or next(iter(perturbation.flipped_at), None)
                _mark_changes(call, nudged.eager, size)

    def _explain(self, calls: list[Expected]) -> None:
        """Runs eager with each known reason why a traced model may differ put in."""
        workload, causes = self._workload, dict[str, Callable[[], AbstractContextManager[Any]]]()
        if frozen := workload.effects.python_state:
            cause = f"self.{frozen[0]} is Python state, which an exported graph freezes"
            causes[cause] = lambda: _restoring(Checkpoint(workload.module, frozen))
        if _may_skip_padding(workload):
            causes[_SKIPS_PADDING] = _without_fast_path
        for cause, around in causes.items():
            for call, found in zip(calls, self._run(around=around), strict=True):
                call.explanations[cause] = found.eager

    def _run(
        self,
        upcast_to: torch.dtype | None = None,
        around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> list[Expected]:
        workload, found = self._workload, []
        # Other inputs leave the state as they found it, so one upcast copy serves all their runs.
        if not (self._others and upcast_to and upcast_to == self._upcast_to):
            self._load(upcast_to)
        changing = workload.effects.state + workload.effects.python_state
        start = Checkpoint(workload.module, changing if self._others else ())
        with _default_dtype(upcast_to or torch.get_default_dtype()):
            for index, inputs in enumerate(self._calls()):
                self._on_call(index)
                found.append(self._call(inputs, mixed=not upcast_to, around=around))
                start.restore()
        return found

    def _calls(self) -> list[Inputs]:
        if self._sequence or self._others:
            return [inputs.fresh() for inputs in self._workload.calls]
        if self._workload.effects.objects:
            return [self._workload.inputs.fresh() for _ in range(self._repeats)]
        return [self._workload.inputs.fresh()] * self._repeats

    def _call(
        self,
        inputs: Inputs,
        mixed: bool = True,
        around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> Expected:
        workload = self._workload
        precision = self._target.mixed_precision() if mixed else contextlib.nullcontext()
        try:
            with around():
                output = workload.step(workload.module, inputs, precision)
            outcome = to_outcome(workload.observe(output, inputs))
        except CrosspathError:
            raise
        except Exception as error:
            if not still_works(self._target.device):
                raise
            self._error = error
            return Expected({}, {}, raises=describe(error))
        return Expected(outcome, outcome, shared_memory=workload.shared_memory(output, inputs))

    def _load(self, upcast_to: torch.dtype | None = None) -> None:
        workload, self._upcast_to = self._workload, None
        snapshot.load_snapshot(workload, self._file, str(self._target.device))
        workload.calls = [inputs.fresh() for inputs in self._others] or workload.calls
        if upcast_to:
            on_cpu = self._target.device.type == "cpu"
            if on_cpu and snapshot.data_bytes(workload, upcast_to) > machine.available_memory():
                raise MemoryError("the upcast weights do not fit in memory")
            snapshot.cast(workload, upcast_to)
            self._upcast_to = upcast_to

    def _rng_state(self) -> Tensor:
        gpus = [torch.get_device_module(self._target.device)] if self._target.on_gpu else []
        return torch.cat([source.get_rng_state() for source in (torch, *gpus)])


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
    yield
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
