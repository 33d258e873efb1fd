"""Reads the plan that a model's file declares, and checks it against the model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from crosspath.base.errors import CrosspathError, suggest
from crosspath.models.workload.loader import ModelLoader
from crosspath.models.workload.module_state import read_slot, read_slots
from crosspath.models.workload.workload import Effects, Workload
from crosspath.records.case import SEQUENCE_AXIS, Sharding

_HOLDS = {
    "counts": "whole-number attribute",
    "columns": "nn.Linear",
    "rows": "nn.Linear",
    "sequence": "module",
}
_FORM = (
    'It returns lists of names, as {"columns": ["up"], "rows": ["down"]}; '
    f"the keys are: {', '.join(_HOLDS)}."
)


def read_sharding(loader: ModelLoader, workload: Workload, ranks: int) -> Sharding:
    model, declared = loader.spec.name, loader.declared_sharding(workload.module)
    if declared is None:
        raise CrosspathError(
            f"{model} has no plan for --ranks.",
            f"Try llama-tp, or define sharding(module) beside your build(). {_FORM}",
        )
    if not isinstance(declared, Mapping) or not all(map(_is_names, declared.values())):
        raise CrosspathError(f"{model}: sharding() did not return a plan.", _FORM)
    for key in declared:
        if key not in _HOLDS:
            close = suggest(str(key), _HOLDS)
            raise CrosspathError(f"{model}: sharding() has the unknown key {key!r}.{close}", _FORM)
    named = {key: _matches(model, workload.module, key, declared[key]) for key in declared}
    sharding = Sharding(ranks, **named)
    if not (sharding.columns and sharding.rows):
        raise CrosspathError(f"{model}: sharding() needs both columns and rows.", _FORM)
    for name, times in Counter(sharding.columns + sharding.rows + sharding.sequence).items():
        if times > 1:
            raise CrosspathError(f"{model}: sharding() splits {name} in two ways.", "Keep one.")
    for what, size in _split_sizes(model, workload, sharding):
        if size % ranks:
            raise CrosspathError(
                f"{model}: {ranks} ranks do not divide {what}, which is {size}.",
                "Give a --ranks that does, or change the size with --set.",
            )
    return sharding


def refuse_effects(model: str, effects: Effects) -> None:
    """A plan does not say which rank holds which part of a cache."""
    if state := effects.state + effects.python_state:
        cause = f"{model} changes self.{state[0]} in each call"
    elif effects.inputs:
        cause = f"{model} changes its inputs in place"
    else:
        return
    raise CrosspathError(f"{cause}, and --ranks cannot split that.", "Leave --ranks out.")


def _is_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


def _matches(model: str, module: nn.Module, key: str, patterns: list[str]) -> tuple[str, ...]:
    if key == "counts":
        known = [name for name, value in read_slots(module).items() if type(value) is int]
    else:
        known = [
            name
            for name, child in module.named_modules()
            # A layer with a forward of its own may do anything with its weight.
            if name and (key == "sequence" or type(child).forward is nn.Linear.forward)
        ]
    found: dict[str, None] = {}
    for pattern in patterns:
        matched = [name for name in known if fnmatchcase(name, pattern)]
        if not matched:
            raise CrosspathError(
                f"{model}: sharding() lists {pattern!r} under {key}, and the model has no such "
                f"{_HOLDS[key]}.{suggest(pattern, known)}",
                "Names are dotted, as in named_modules(), and * stands for any text.",
            )
        found |= dict.fromkeys(matched)
    return tuple(found)


def _split_sizes(model: str, workload: Workload, sharding: Sharding) -> Iterator[tuple[str, int]]:
    sizes = [
        *sharding.counts,
        *(f"{name}.out_features" for name in sharding.columns),
        *(f"{name}.in_features" for name in sharding.rows),
    ]
    yield from ((name, read_slot(workload.module, name)) for name in sizes)
    if sharding.sequence:
        given = workload.inputs.tensors()
        if not given or given[0].ndim <= SEQUENCE_AXIS:
            raise CrosspathError(
                f"{model}: its first input has no sequence to split.",
                "A plan with `sequence` needs a first input of [batch, sequence, …].",
            )
        yield "the length of the sequence", given[0].shape[SEQUENCE_AXIS]
