"""The worker that builds a model with its sequence of calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Size, nn

from crosspath.errors import CrosspathError
from crosspath.measure.builder import Builder
from crosspath.measure.plans import Model
from crosspath.models.workload.recipe import Recipe
from crosspath.models.workload.training import mark_inputs
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.varying import form_of
from crosspath.reports.figures import assignments
from crosspath.settings import Settings
from crosspath.sweep.traces import default_steps, room_for_largest
from crosspath.workers.messages import StageListener


class SweepBuilder(Builder):
    def __init__(
        self,
        enter: StageListener,
        recipe: Recipe,
        settings: Settings,
        steps: Sequence[Mapping[str, Any]],
    ) -> None:
        super().__init__(enter, recipe, settings)
        self._steps = steps

    def build(self, file: Path) -> Model:
        model, workload = super().build(file), self._workload
        model.step_labels = [assignments(step) for step in self._steps] or _labels(workload)
        named = zip(
            workload.input_names(workload.inputs), workload.dynamic_axes() or (), strict=False
        )
        model.dynamic_axes = {name: axes for name, axes in named if axes}
        return model

    def make(self) -> Workload:
        maker = self._maker
        maker.open_config()
        listed = [] if self._steps else maker.listed_calls()
        if not (self._steps or listed):
            self._steps = default_steps(maker.recipe, maker.is_serving_block)
        self._room = room_for_largest(maker.recipe, self._steps)
        first = {**self._room, **(self._steps[0] if self._steps else {})}
        workload = maker.make(overrides=first)
        # The workers rebuild the module as it is here.
        maker.recipe = replace(maker.recipe, params={**maker.params, **first})
        workload.calls = listed or [self._inputs_at(step, workload) for step in self._steps]
        workload.inputs = workload.calls[0]
        for call in workload.calls if workload.train else ():
            mark_inputs(workload.module, call.tensors())
        return workload

    def _inputs_at(self, step: Mapping[str, Any], workload: Workload) -> Inputs:
        if self._recipe.kind == "hf":
            inputs = self._maker.inputs_for(step)
            same_model = step.get("layers") == self._steps[0].get("layers")
        else:
            module, inputs = self._maker.build({**self._room, **step})
            same_model = self._weight_shapes(module) == self._weight_shapes(workload.module)
        if not same_model:
            raise CrosspathError(
                f"{self._recipe.name} has other weights at {assignments(step)}, so that is another "
                "model rather than another call.",
                "Sweep only what changes the inputs, such as seq or batch.",
            )
        return inputs

    def _weight_shapes(self, module: nn.Module) -> list[Size]:
        # A user's buffer may be a table made for the longest call, which serves the others too.
        buffers = module.buffers() if self._recipe.kind == "block" else ()
        return [tensor.shape for tensor in (*module.parameters(), *buffers)]


def _labels(workload: Workload) -> list[str]:
    """Names each call by the first two of its inputs that change."""
    forms = [form_of(workload, call) for call in workload.calls]
    changing = [name for name in forms[0] if len({form.get(name) for form in forms}) > 1][:2]
    return [
        " ".join(f"{name}={_brief(form.get(name, ''))}" for name in changing) or f"call {number}"
        for number, form in enumerate(forms, 1)
    ]


def _brief(form: str) -> str:
    return form[form.index("[") :].replace(" ", "") if form.endswith("]") else form
