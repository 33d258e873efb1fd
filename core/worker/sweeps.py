"""The sequence of calls that `shapes`, `tune` and `export` send, and their default sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Size, nn

from crosspath.base.errors import CrosspathError, NoCalls
from crosspath.base.text import assignments
from crosspath.models.workload.loader import ModelLoader
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.export.dynamic_shapes import input_signature
from crosspath.records.artifacts import ModelInfo
from crosspath.records.case import ModelSpec

Steps = Sequence[Mapping[str, Any]]

# A first size, a second, one that is not round, the special case 1, and a large one.
_ONE_KEY = {"seq": (16, 32, 33, 1, 128), "batch": (2, 4, 5, 1, 8)}
# Requests join, all grow by a token, one long one is left, a burst comes, and a shape returns.
_BATCHES = (2, 4, 4, 1, 8, 4)
_LENGTHS = (48, 64, 65, 200, 128, 64)


def make_with_calls(loader: ModelLoader, steps: Steps) -> tuple[Workload, Steps]:
    """Also returns the steps that were used, which are none for the model's own calls."""
    if loader.spec.submodule:
        raise CrosspathError("--submodule does not go with a sweep.", "Leave one of them out.")
    loader.open_config()
    listed = [] if steps else loader.listed_calls()
    if not (steps or listed):
        steps = default_steps(loader.spec, loader.is_serving_block)
    room = room_for_largest(loader.spec, steps)
    first = {**room, **(steps[0] if steps else {})}
    workload = loader.make(overrides=first)
    # The workers rebuild the module as it is here.
    loader.spec = replace(loader.spec, params={**loader.params, **first})

    def weight_shapes(module: nn.Module) -> list[Size]:
        # A user's buffer may be a table made for the longest call, which serves the others too.
        buffers = module.buffers() if loader.spec.kind == "block" else ()
        return [tensor.shape for tensor in (*module.parameters(), *buffers)]

    def inputs_at(step: Mapping[str, Any]) -> Inputs:
        if loader.spec.is_from_library or loader.spec.kind == "captured":
            inputs, same_model = loader.inputs_for(step), step.get("layers") == first.get("layers")
        else:
            module, inputs = loader.build({**room, **step})
            same_model = weight_shapes(module) == weight_shapes(workload.module)
        if not same_model:
            raise CrosspathError(
                f"{loader.spec.name} has other weights at {assignments(step)}, so that is another "
                "model rather than another call.",
                "Sweep only what changes the inputs, such as seq or batch.",
            )
        return inputs

    workload.calls = listed or [inputs_at(step) for step in steps]
    workload.inputs = workload.calls[0]
    return workload, steps


def describe_calls(model: ModelInfo, workload: Workload, steps: Steps) -> None:
    model.step_labels = [assignments(step) for step in steps] or _labels(workload)
    named = zip(workload.input_names(workload.inputs), workload.dynamic_axes() or (), strict=False)
    model.dynamic_axes = {name: axes for name, axes in named if axes}


def _labels(workload: Workload) -> list[str]:
    """Names each call by the first two of its inputs that change."""
    forms = [input_signature(workload, call) for call in workload.calls]
    changing = [name for name in forms[0] if len({form.get(name) for form in forms}) > 1][:2]
    return [
        " ".join(f"{name}={_brief(form.get(name, ''))}" for name in changing) or f"call {number}"
        for number, form in enumerate(forms, 1)
    ]


def _brief(form: str) -> str:
    return form[form.index("[") :].replace(" ", "") if form.endswith("]") else form


_SERVING = {"batch": _BATCHES, "context": _LENGTHS, "seq": _LENGTHS}


def default_steps(spec: ModelSpec, serving: bool) -> list[dict[str, int]]:
    sizes = spec.sizes or {}
    if serving:
        keys = [key for key in _SERVING if key in sizes]
        keys = [key for key in keys if key not in spec.params] or keys
        return [{key: _SERVING[key][step] for key in keys} for step in range(len(_BATCHES))]
    key = next((key for key in _ONE_KEY if key in sizes), None)
    if key is None:
        raise NoCalls(
            f"{spec.name} has no calls to send.",
            "Pass --sweep KEY=A,B,C for an argument of its function, or define calls() beside it.",
        )
    return [{key: size} for size in _ONE_KEY[key]]


def room_for_largest(spec: ModelSpec, steps: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """A block allocates for `max_KEY`. Unless that is set, it is the sweep's largest KEY."""
    return {
        f"max_{key}": max(step[key] for step in steps)
        for key in next(iter(steps), ())
        if f"max_{key}" in (spec.sizes or ()) and f"max_{key}" not in spec.params
    }
