"""Works out what each call should give, by running eager at the dtype and in float64."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high

import torch
from torch import Tensor

from crosspath.base.errors import describe
from crosspath.base.notices import Notice, notice
from crosspath.models.workload import snapshot
from crosspath.models.workload.slots import read_slots
from crosspath.models.workload.training import GRADIENT
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Effects, Inputs, Outcome, Workload, to_outcome
from crosspath.paths.contract import Target
from crosspath.runtime import machine
from crosspath.worker.effects import find_effects
from crosspath.worker.judge import FLOORS, Expected, Tolerance, judge

# A few random bits can agree by chance, so a model that draws any is run this often.
_RUNS_IF_RANDOM = 8
_PERTURBATIONS = 3
_NEARLY_ZERO = 1e-5


@dataclass
class Reference:
    name: str
    effects: Effects
    calls: list[Expected]

    def expected(self, call: int) -> Expected:
        """A model without state has one entry, which stands for every call."""
        return self.calls[min(call, len(self.calls)) - 1]

    def notices(self) -> list[Notice]:
        """What each row should say about the model, and about how far it can be checked."""
        other = [] if self.name == "float64" else [notice("other-reference", name=self.name)]
        return [*other, *_on_effects(self.effects), *_on_outputs(self.calls[0])]

    def save(self, file: Path) -> None:
        torch.save(self, file)

    @staticmethod
    def load(file: Path) -> "Reference":
        return torch.load(file, weights_only=False, mmap=True)


class Oracle:
    """Runs eager from a snapshot: the first call twice, or the model's sequence of calls."""

    def __init__(self, workload: Workload, file: Path, target: Target) -> None:
        self._workload, self._file, self._target = workload, file, target
        self._sequence = bool(workload.calls)
        self._repeats = 2

    def reference(self) -> Reference:
        runs = self._eager_runs()
        name, truth = self._truth(runs[0])
        calls = [Expected(*pair) for pair in zip(runs[0], truth, strict=True)]
        for call in calls:
            call.scales = _scales_for_zero_gradients(call.truth)
        tolerance = Tolerance(self._target.dtype)
        for rerun in runs[1:]:
            for call, outcome in zip(calls, rerun, strict=True):
                checks = judge(
                    outcome, Expected(call.eager, call.eager, scales=call.scales), tolerance, 1
                )
                call.random |= {check.name for check in checks if check.status != "ok"}
        if name == "float64" and any(_discrete(call.truth) for call in calls):
            self._find_near_ties(calls)
        return Reference(name, self._workload.effects, calls)

    def _eager_runs(self) -> list[list[Outcome]]:
        workload = self._workload
        workload.effects = Effects()
        self._load()
        rng_before = self._rng_state()
        seen: list[Outcome] = []
        calls = self._calls()
        watched = calls if len(calls) > 1 else calls * 2
        workload.effects = find_effects(workload, watched, lambda c: seen.append(self._call(c)))
        draws_random = not rng_before.equal(self._rng_state())
        if workload.effects == Effects() and not self._sequence:
            self._repeats = 1
            runs = [seen[:1], seen[1:]]
        else:
            runs = [self._run(), self._run()]
        return runs + [self._run() for _ in range(_RUNS_IF_RANDOM - 2 if draws_random else 0)]

    def _truth(self, eager: list[Outcome]) -> tuple[str, list[Outcome]]:
        is_half = self._target.dtype in ("float16", "bfloat16")
        why = ""
        for dtype in (torch.float64, torch.float32) if is_half else (torch.float64,):
            name = str(dtype).removeprefix("torch.")
            try:
                truth = self._run(dtype)
            except Exception as error:
                why = why or f"float64 could not run: {describe(error)}"
            else:
                return f"{name} ({why})" if why else name, truth
        return f"eager in {self._target.dtype} ({why})", eager

    def _find_near_ties(self, calls: list[Expected]) -> None:
        """Nudges every float by about a rounding error, both ways, and sees which results flip."""
        size = FLOORS[self._target.dtype]

        def nudge(seed: int, sign: int) -> None:
            noise = torch.Generator(self._target.device).manual_seed(seed)
            workload = self._workload
            held = tensors([read_slots(workload.module), workload.inputs, workload.calls])
            for tensor in {id(t): t for t in held if t.dtype == torch.float64}.values():
                if 0 not in tensor.stride():
                    tensor.mul_(torch.empty_like(tensor).normal_(generator=noise) * sign * size + 1)

        for seed, sign in ((seed, sign) for seed in range(_PERTURBATIONS) for sign in (1, -1)):
            try:
                run = self._run(torch.float64, lambda: nudge(seed, sign))  # noqa: B023
            except Exception:
                return  # the model refuses nudged values, so nothing is excused as a near-tie
            for call, outcome in zip(calls, run, strict=True):
                for name, truth in _discrete(call.truth).items():
                    nudged = outcome.get(name)
                    if isinstance(nudged, Tensor) and nudged.shape == truth.shape:
                        call.near_ties[name] = (nudged != truth) | call.near_ties.get(name, False)

    def _run(
        self, upcast_to: torch.dtype | None = None, then: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        self._load()
        if upcast_to is None:
            return [self._call(inputs) for inputs in self._calls()]
        if self._target.device.type == "cpu" and (
            snapshot.data_bytes(self._workload, upcast_to) > machine.available_memory()
        ):
            raise MemoryError("the upcast weights do not fit in memory")
        snapshot.cast(self._workload, upcast_to)
        then()
        with _default_dtype(upcast_to):
            return [self._call(inputs, mixed=False) for inputs in self._calls()]

    def _calls(self) -> list[Inputs]:
        if self._sequence:
            return [inputs.fresh() for inputs in self._workload.calls]
        return [self._workload.inputs.fresh()] * self._repeats

    def _call(self, inputs: Inputs, mixed: bool = True) -> Outcome:
        precision = self._target.mixed_precision() if mixed else contextlib.nullcontext()
        output = self._workload.step(self._workload.module, inputs, precision)
        return to_outcome(self._workload.observe(output, inputs))

    def _load(self) -> None:
        snapshot.load_snapshot(self._workload, self._file, str(self._target.device))

    def _rng_state(self) -> Tensor:
        gpus = [torch.get_device_module(self._target.device)] if self._target.on_gpu else []
        return torch.cat([source.get_rng_state() for source in (torch, *gpus)])


def _on_effects(effects: Effects) -> Iterator[Notice]:
    if state := [f"self.{slot}" for slot in effects.state + effects.python_state]:
        yield notice("keeps-state", state=state)
    if effects.inputs:
        yield notice("changes-inputs")


def _on_outputs(call: Expected) -> Iterator[Notice]:
    values = {name: value for name, value in call.eager.items() if isinstance(value, Tensor)}
    reshaped = [n for n, v in values.items() if v.shape != getattr(call.truth.get(n), "shape", 0)]
    if reshaped and not call.random.issuperset(reshaped):
        yield notice("shape-by-rounding", output=reshaped[0])
    if values and not any(value.numel() for value in values.values()):
        yield notice("empty-outputs")
    floats = [v for v in values.values() if v.is_floating_point() and v.element_size() > 1]
    tests = {"NaN": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    if found := [name for name, test in tests.items() if any(test(v).any() for v in floats)]:
        yield notice("eager-not-finite", values=" and ".join(found))


def _scales_for_zero_gradients(truth: Outcome) -> dict[str, float]:
    """Some are zero in theory, as a key's bias's is. They are judged by the size of the others."""
    sizes = {
        name: float(value.norm()) / value.numel() ** 0.5
        for name, value in truth.items()
        if name.startswith(GRADIENT) and isinstance(value, Tensor) and value.numel()
    }
    typical = median_high([size for size in sizes.values() if size] or [0.0])
    return {name: typical for name, size in sizes.items() if size < _NEARLY_ZERO * typical}


def _discrete(outcome: Outcome) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in outcome.items()
        if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
    }


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
