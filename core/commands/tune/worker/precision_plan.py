"""Finds the modules that have to stay in float32, by running the very lines that `tune` prints."""

import contextlib
import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from crosspath.base.errors import Unsupported
from crosspath.commands.tune.records import PlanPrecision, PrecisionPlan
from crosspath.paths.transforms.precision import apply_transforms
from crosspath.records.artifacts import TrialInput
from crosspath.verify.check_call import CompiledWorkload, check_call, check_calls
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel
from crosspath.worker.trials import load_trial


def plan(context: WorkerContext, request: PlanPrecision) -> PrecisionPlan:
    return _Search(LoadedModel(context, request.artifacts), request).run()


class _Search:
    """Starts with all in float32, and lowers the largest parts that the error allows."""

    def __init__(self, model: LoadedModel, request: PlanPrecision) -> None:
        self._model, self._request, self._root = model, request, model.workload.module
        self._end, self._is_cut_short = time.monotonic() + request.seconds, False
        self._sizes = {
            name: size
            for name, part in self._root.named_modules(remove_duplicate=False)
            if (size := sum(weight.numel() for weight in part.parameters()))
        }
        # With a module, all those around it.
        self._kept: set[str] = set()
        # Those that an earlier plan failed. The others are tried only on a finished one.
        self._hard_trials: list[TrialInput] = []

    def run(self) -> PrecisionPlan:
        trials = getattr(self._request.artifacts.trials, "inputs", [])
        if self._holds(set(), trials):
            return PrecisionPlan((), 0.0, True)
        while True:
            self._kept, before = set(self._sizes), None
            # What one module needs can depend on another's type, as with tied weights.
            while self._kept != before:
                before = self._kept
                self._lower(self._children(""))
            with self._lowered(self._kept) as subject:
                failed = next((each for each in trials if not _passes(subject, each)), None)
                share = self._float32_share()
            if failed is None or failed in self._hard_trials or self._is_cut_short:
                break
            self._hard_trials.append(failed)
        if self._kept == set(self._sizes) or not self._holds(self._kept, []):
            why = "the budget ended" if self._is_cut_short else "the error was too large"
            raise Unsupported(f"no submodule could be lowered: {why}")
        return PrecisionPlan(self._innermost(self._kept), share, not self._is_cut_short)

    def _lower(self, names: list[str]) -> None:
        """All at once if it can, or else by halves, or else the parts of the one that is left."""
        self._is_cut_short |= bool(names) and time.monotonic() > self._end
        if not names or self._is_cut_short:
            return
        prefixes = tuple(f"{name}." for name in names)
        fewer = {name for name in self._kept if not f"{name}.".startswith(prefixes)}
        if self._holds(fewer, self._hard_trials):
            self._kept = fewer
        elif len(names) > 1:
            self._lower(names[: len(names) // 2])
            self._lower(names[len(names) // 2 :])
        else:
            self._lower(self._children(names[0]))

    def _children(self, parent: str) -> list[str]:
        own = (n for n in self._sizes if n and n in self._kept and n.rpartition(".")[0] == parent)
        return sorted(own, key=lambda name: -self._sizes[name])

    def _innermost(self, kept: set[str]) -> tuple[str, ...]:
        parents = {name.rpartition(".")[0] for name in kept if name}
        return tuple(name for name in self._sizes if name in kept - parents)

    def _holds(self, kept: set[str], trials: Sequence[TrialInput]) -> bool:
        with self._lowered(kept) as subject:
            return self._is_within(subject) and all(_passes(subject, each) for each in trials)

    def _is_within(self, subject: CompiledWorkload) -> bool:
        model, aim = self._model, self._model.case.tolerance or 0.0
        calls = [check_call(subject, subject.workload.inputs, model.reference().expected(1))]
        if model.artifacts.calls and calls[0].result.status == "ok":
            subject.compiled.reset()
            calls += check_calls(subject, model.reference(model.artifacts.calls))
        return all(call.result.status == "ok" and (call.result.error or 0) <= aim for call in calls)

    def _float32_share(self) -> float:
        """Under autocast every weight is stored so, and those count that are used so."""
        if self._request.transforms.autocast:
            parts = map(self._root.get_submodule, self._kept)
            wide = {weight for part in parts for weight in part.parameters(recurse=False)}
        else:
            wide = {weight for weight in self._root.parameters() if weight.element_size() > 2}
        return sum(weight.numel() for weight in wide) / self._sizes[""]

    @contextlib.contextmanager
    def _lowered(self, kept: set[str]) -> Iterator[CompiledWorkload]:
        model, workload = self._model, self._model.workload
        transforms = replace(self._request.transforms, kept=self._innermost(kept))
        target = replace(model.target, transforms=transforms)
        with _taken_back(self._root):
            apply_transforms(self._root, transforms, target.device, target.dtype)
            eager = model.path.prepare(workload, target)
            yield CompiledWorkload(workload, target, eager, model.tolerance, False)
            eager.reset()


def _passes(subject: CompiledWorkload, trial: TrialInput) -> bool:
    if trial.eager_raises:  # no precision changes that, and on a GPU it would end the search
        return True
    subject.compiled.reset()
    call = check_call(subject, *load_trial(trial), is_made_up=trial.is_made_up)
    return not call.result.is_finding


@contextlib.contextmanager
def _taken_back(root: nn.Module) -> Iterator[None]:
    """Casts of weights and buffers, hooks, and attributes."""
    weights = [(weight, weight.data) for weight in root.parameters()]
    attributes = [
        (part, {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(part).items()})
        for part in root.modules()
    ]
    yield
    for part, before in attributes:
        vars(part).clear()
        vars(part).update(before)
    for weight, data in weights:
        weight.data = data
