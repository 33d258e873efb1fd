"""The sequence of calls that `shapes` sends."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Size, nn

from crosspath.base.errors import CrosspathError
from crosspath.base.text import assignments
from crosspath.models.workload.making import Maker
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.varying import form_of
from crosspath.runtime.requests.building import Model
from crosspath.worker.sweep_sizes import default_steps, room_for_largest

Steps = Sequence[Mapping[str, Any]]


def make_with_calls(maker: Maker, steps: Steps) -> tuple[Workload, Steps]:
    """Also returns the steps that were used, which are none for the model's own calls."""
    if maker.recipe.submodule:
        raise CrosspathError("--submodule does not go with a sweep.", "Leave one of them out.")
    maker.open_config()
    listed = [] if steps else maker.listed_calls()
    if not (steps or listed):
        steps = default_steps(maker.recipe, maker.is_serving_block)
    room = room_for_largest(maker.recipe, steps)
    first = {**room, **(steps[0] if steps else {})}
    workload = maker.make(overrides=first)
    # The workers rebuild the module as it is here.
    maker.recipe = replace(maker.recipe, params={**maker.params, **first})

    def weight_shapes(module: nn.Module) -> list[Size]:
        # A user's buffer may be a table made for the longest call, which serves the others too.
        buffers = module.buffers() if maker.recipe.kind == "block" else ()
        return [tensor.shape for tensor in (*module.parameters(), *buffers)]

    def inputs_at(step: Mapping[str, Any]) -> Inputs:
        if maker.recipe.is_from_library:
            inputs, same_model = maker.inputs_for(step), step.get("layers") == first.get("layers")
        else:
            module, inputs = maker.build({**room, **step})
            same_model = weight_shapes(module) == weight_shapes(workload.module)
        if not same_model:
            raise CrosspathError(
                f"{maker.recipe.name} has other weights at {assignments(step)}, so that is another "
                "model rather than another call.",
                "Sweep only what changes the inputs, such as seq or batch.",
            )
        return inputs

    workload.calls = listed or [inputs_at(step) for step in steps]
    workload.inputs = workload.calls[0]
    return workload, steps


def describe_calls(model: Model, workload: Workload, steps: Steps) -> None:
    model.step_labels = [assignments(step) for step in steps] or _labels(workload)
    named = zip(workload.input_names(workload.inputs), workload.dynamic_axes() or (), strict=False)
    model.dynamic_axes = {name: axes for name, axes in named if axes}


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
