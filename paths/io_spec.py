"""The names under which exported files take and give tensors."""

import keyword
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from crosspath.capture.internals.shape_guards import Guard
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Outcome, Workload, positional_names


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    # None for an axis that is left open.
    shape: list[int | None]


@dataclass
class IOSpec:
    """A graph takes the inputs, then the state. It gives outputs, flags, then updates."""

    inputs: list[TensorSpec] = field(default_factory=list)
    state: list[TensorSpec] = field(default_factory=list)
    outputs: list[TensorSpec] = field(default_factory=list)
    # The inputs that may be given by position, which is then the one that `forward` has for them.
    positional: list[str] = field(default_factory=list)
    # The name of the flags. Only a graph with value checks has them, one for each.
    flags: str = ""
    # For each input or piece of state that a call changes, the name of its new value.
    updates: dict[str, str] = field(default_factory=dict)
    # For each tensor of an `Outcome`, the output, update or state that stands for it.
    observed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Package:
    """What a path wrote."""

    # For the manifest.
    kind: str
    # The source of loader.py. What it imports from `crosspath.paths.standalone` is written into it.
    loader: Path
    # For the manifest, where the loader finds them.
    settings: dict[str, Any] = field(default_factory=dict)
    # What the graph assumes of its inputs' sizes, and what it checks of their values.
    guards: list[Guard] = field(default_factory=list)
    value_checks: list[str] = field(default_factory=list)
    # The packages that check.py has to do without, besides crosspath and the user's own.
    without: tuple[str, ...] = ()


def make_io_spec(workload: Workload, outcomes: list[Outcome]) -> IOSpec:
    """`outcomes` has one for each call, so an axis is open if it differs among them."""
    io_spec, taken = IOSpec(), set[str]()

    def port(wanted: str, examples: list[Any]) -> TensorSpec:
        taken.add(name := identifier(wanted, taken))
        sizes = zip(*(example.shape for example in examples), strict=True)
        shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
        return TensorSpec(name, str(examples[0].dtype).removeprefix("torch."), shape)

    calls = [call.tensors() for call in workload.calls or [workload.inputs]]
    by_name = {
        name: port(name, [call[position] for call in calls])
        for position, name in enumerate(workload.input_names(workload.inputs))
    }
    io_spec.inputs = list(by_name.values())
    example = workload.inputs
    io_spec.positional = [port.name for port in io_spec.inputs[: len(tensors(example.args))]]
    later = positional_names(workload.module)[len(example.args) :]
    io_spec.positional += [by_name[name].name for name in takewhile(by_name.__contains__, later)]
    in_place = {f"input {[*by_name][position]}" for position in workload.effects.inputs}
    for name in (name for name, value in outcomes[0].items() if isinstance(value, Tensor)):
        examples = [outcome[name] for outcome in outcomes]
        if name.startswith("output"):
            io_spec.outputs.append(port(output_name(name), examples))
            io_spec.observed[name] = io_spec.outputs[-1].name
            continue
        if name.startswith("input ") and name not in in_place:  # what a call left in an object
            io_spec.outputs.append(port(f"{name.removeprefix('input ')}_next", examples))
            io_spec.observed[name] = io_spec.outputs[-1].name
            continue
        if name.startswith("self."):
            io_spec.state.append(port(name.removeprefix("self."), examples))
        changed = by_name[name[len("input ") :]] if name.startswith("input ") else io_spec.state[-1]
        io_spec.updates[changed.name] = port(f"{changed.name}_next", examples).name
        is_state = name.startswith("self.")
        io_spec.observed[name] = changed.name if is_state else io_spec.updates[changed.name]
    io_spec.flags = identifier("failed_checks", taken)
    return io_spec


def output_name(leaf: str) -> str:
    """`output['logits']` becomes `logits`."""
    return identifier(re.sub(r"^output(\['|\.)", "", leaf), ())


def identifier(text: str, taken: Collection[str]) -> str:
    """`batch['ids']` becomes `batch_ids`, which can be a keyword argument."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "value"
    name = f"_{name}" if name[0].isdigit() or keyword.iskeyword(name) or name == "self" else name
    while name in taken:
        name += "_"
    return name
