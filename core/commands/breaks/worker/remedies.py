"""What might remove a model's breaks with no edit, and what each does to its results."""

import contextlib
import functools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import nn

from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.internals.compile_options import dynamo_set_by
from crosspath.capture.internals.module_calls import compiled_parts
from crosspath.commands.breaks.worker.tracer import Reached, Tracer
from crosspath.models.workload.training import Trained
from crosspath.models.workload.tree import leaves
from crosspath.models.workload.workload import Inputs, Outcome, Workload, to_outcome
from crosspath.paths.transforms.submodules import largest_submodules
from crosspath.records.breaks import Condition, Remedy

_EVAL = Remedy("model.eval()", "stops-training")


class Remedies:
    def __init__(self, tracer: Tracer, calls: Sequence[Inputs]) -> None:
        self._tracer, self._calls, self._model = tracer, calls, tracer.workload.module
        self._judged = functools.cache(self._judge)

    def for_breaks(self, tracing: Tracing, in_force: Sequence[Remedy]) -> list[Remedy]:
        """In the order to try them: what guards a line, Dynamo's settings, then submodules."""
        breaks = [found for found in tracing.breaks() if not found.caused_by]
        with applied(self._model, in_force):
            reached = self._tracer.reach(tracing)
            conditions = dict.fromkeys(each for found in breaks for each in found.conditions)
            edits = [self._switch_off(each, reached) for each in conditions if each.off]
            is_in_library = any(found.library and found.kind != "optimiser" for found in breaks)
            around = self._compile_around(reached) if is_in_library and not in_force else None
        causes = [cause for found in breaks for cause in found.causes]
        settings = [Remedy(cause.setting, is_setting=True) for cause in causes if cause.setting]
        every = [*map(self._judged, filter(None, edits)), *settings, *filter(None, [around])]
        return [remedy for remedy in dict.fromkeys(every) if remedy not in in_force]

    def _switch_off(self, condition: Condition, reached: Reached) -> Remedy | None:
        workload = self._tracer.workload
        if condition.kind == "training-mode":
            return _EVAL if self._model.training and not workload.train else None
        if condition.kind == "argument":
            is_given = workload.arguments(workload.inputs).get(condition.name) is not None
            can_go = is_given and condition.off == "None"
            return Remedy(f"{condition.name}=None", argument=condition.name) if can_go else None
        holder, _, attribute = condition.name.removeprefix("self.").rpartition(".")
        statements: dict[int, str] = {}
        for name, module in self._model.named_modules():
            owner = getattr(module, holder, None) if holder else module
            value = getattr(owner, attribute, None) if _has_attributes(owner) else None
            off = _switched_off(value, condition.off)
            if off is not None and module in reached.modules[condition.file, condition.function]:
                is_shared = getattr(self._model, holder, None) is owner
                target = [_as_python("" if is_shared else name), holder, attribute]
                statements.setdefault(id(owner), f"{'.'.join(filter(None, target))} = {off}")
        return Remedy("; ".join(statements.values())) if statements else None

    def _compile_around(self, reached: Reached) -> Remedy | None:
        broken = set[nn.Module]().union(*reached.modules.values())

        def is_unbroken(_: str, child: nn.Module) -> bool:
            is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
            has_weights = next(child.parameters(), None) is not None
            return has_weights and not is_container and broken.isdisjoint(child.modules())

        names = [name for name, _ in largest_submodules(self._model, is_unbroken)]
        if not names or self._model not in broken or compiled_parts(self._model):
            return None
        keywords = ", ".join(f"{k}={v!r}" for k, v in self._tracer.options.keywords.items())
        statement = f"for name in {names}: model.get_submodule(name).compile({keywords})"
        return Remedy(statement, submodules=tuple(names))

    def _judge(self, remedy: Remedy) -> Remedy:
        """Compares eager with and without it."""
        if remedy == _EVAL:
            return remedy
        with contextlib.suppress(Exception):  # the model cannot run with it, or not twice
            before, after = self._results([]), self._results([remedy])
            if remedy.argument:
                kept = {name: value for name, value in after[0].items() if value is not None}
                drops = tuple(n for n, v in before[0].items() if v is not None and n not in kept)
                if drops and kept and _same(kept, {name: before[0][name] for name in kept}):
                    return replace(remedy, effect="drops-outputs", drops=drops)
            elif _same(before, after):
                return remedy
            elif _same(self._results([_EVAL]), self._results([_EVAL, remedy])):
                return replace(remedy, effect="changes-training")
        return replace(remedy, effect="changes-outputs")

    def _results(self, remedies: Sequence[Remedy]) -> list[Outcome]:
        """The outputs on the example come first."""
        results = []
        with applied(self._model, remedies):
            self._tracer.seed()
            for call in self._calls:
                inputs = without_arguments(self._tracer.workload, call, remedies)
                step = self._tracer.call_in_eager(inputs)
                output, more = (
                    (step.output, step.gradients) if type(step) is Trained else (step, {})
                )
                # A draw that is left out changes training, even if this one happened to do nothing.
                draws = [torch.rand(()), numpy.random.rand(), random.random()]
                results += [to_outcome(leaves(each, "output")) for each in (output, [more, draws])]
        return results


@contextlib.contextmanager
def applied(model: nn.Module, remedies: Sequence[Remedy]) -> Iterator[None]:
    """Runs the very statements that a report advises, and then takes them back."""
    owners: list[Any] = [*model.modules()]
    owners += filter(_has_attributes, [held for each in owners for held in vars(each).values()])
    before = [(vars(owner), dict(vars(owner))) for owner in owners]
    with contextlib.ExitStack() as undo:
        try:
            for remedy in remedies:
                if not (remedy.is_setting or remedy.argument):
                    exec(remedy.statement, {"model": model})
        finally:
            for now, old in before:
                for key in now.keys() - old.keys():
                    undo.callback(now.pop, key, None)
                undo.callback(now.update, {k: v for k, v in old.items() if now.get(k) is not v})
        with dynamo_set_by([remedy.statement for remedy in remedies if remedy.is_setting]):
            yield


def without_arguments(workload: Workload, inputs: Inputs, remedies: Sequence[Remedy]) -> Inputs:
    """A fresh copy."""
    gone, inputs = {remedy.argument for remedy in remedies}, inputs.fresh()
    given = [None if name in gone else value for name, value in workload.arguments(inputs).items()]
    kwargs = {name: None if name in gone else value for name, value in inputs.kwargs.items()}
    return Inputs(tuple(given[: len(inputs.args)]), kwargs)


def _switched_off(value: Any, off: str | None) -> bool | float | None:
    """For a flag or a rate that is on. A size or a layer is architecture, and no switch."""
    is_on = isinstance(value, bool | float) and value and off in ("0", "0.0", "False")
    return (False if value is True else 0.0) if is_on else None


def _has_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, type | torch.Tensor)


def _as_python(name: str) -> str:
    if re.fullmatch(r"([A-Za-z_]\w*(\.|$))*", name, re.ASCII):
        return f"model.{name}".rstrip(".")
    return f"model.get_submodule({name!r})"


def _same(before: Any, after: Any) -> bool:
    ours, theirs = dict(leaves(before)), dict(leaves(after))
    return ours.keys() == theirs.keys() and all(
        value.shape == theirs[name].shape and value.allclose(theirs[name], equal_nan=True)
        if isinstance(value, torch.Tensor)
        else value == theirs[name]
        for name, value in ours.items()
    )
