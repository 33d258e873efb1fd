"""A module with its inputs, and what a call to it leaves behind."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from crosspath.models.workload.module_state import UnfilledSlots, read_slot, read_slots
from crosspath.models.workload.training import GRADIENT, Trained, with_gradients
from crosspath.models.workload.tree import holders, leaves, tensors
from crosspath.records.case import Sharding

# Everything that a call returned or changed, by name: "output['logits']", "self.total", "input x".
Outcome = dict[str, Tensor | str | None]
_MOST_QUEUED_ELEMENTS = 2**14


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def fresh(self) -> "Inputs":
        """A copy that a call may change. Strides and aliases are kept."""
        return copy.deepcopy(self)

    def tensors(self) -> list[Tensor]:
        return tensors(self)


@dataclass(frozen=True)
class Effects:
    """What a call changes besides returning, as seen in eager."""

    # Positions in `Inputs.tensors()`.
    inputs: tuple[int, ...] = ()
    # Slots whose tensors change in value only. Every path has to carry these.
    state: tuple[str, ...] = ()
    # Slots that change in another way on every call, such as a counter or a growing list.
    python_state: tuple[str, ...] = ()
    # Whether each call leaves different state from the one before.
    accumulates: bool = False
    # Says which input has its shape changed in place, and where.
    reshapes: str | None = None
    # Arguments, such as a cache, that hold other things after a call than before it.
    objects: tuple[str, ...] = ()

    @property
    def changes_inputs(self) -> bool:
        return bool(self.inputs or self.objects)


@dataclass
class Workload:
    module: nn.Module
    inputs: Inputs
    # The sequence that `shapes` and `check` send through, if the model has one.
    calls: list[Inputs] = field(default_factory=list)
    effects: Effects = Effects()
    # How many tokens a call with `inputs` processes, for serving blocks and text `hf:` models.
    tokens: int | None = None
    # Whether a call includes the backward pass.
    train: bool = False
    # With --ranks, how the module is split.
    sharding: Sharding | None = None
    # Noted when its data is first saved or loaded.
    unfilled: UnfilledSlots | None = None

    def step(
        self, function: Callable[..., Any], inputs: Inputs, precision: AbstractContextManager[Any]
    ) -> Any:
        """Calls the module, or something compiled from it. The result is for `observe`."""

        def forward() -> Any:
            with precision:
                return function(*inputs.args, **inputs.kwargs)

        return with_gradients(forward, self.trainable(inputs)) if self.train else forward()

    def trainable(self, inputs: Inputs) -> dict[str, Tensor]:
        """What needs a gradient, by that gradient's name."""
        if not self.train:
            return {}
        named: list[tuple[str, Tensor]] = [
            (f"self.{name}", value) for name, value in self.module.named_parameters()
        ]
        if any(tensor.requires_grad for tensor in inputs.tensors()):
            named += zip(self.input_names(inputs), inputs.tensors(), strict=True)
        return {GRADIENT + name: tensor for name, tensor in named if tensor.requires_grad}

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        """By the names of the parameters of `forward`."""
        names = positional_names(self.module)
        named = {
            names[index] if index < len(names) else f"args[{index}]": value
            for index, value in enumerate(inputs.args)
        }
        return named | inputs.kwargs

    def named_inputs(self, inputs: Inputs) -> list[tuple[str, Any]]:
        """The leaves of `inputs`, named after the parameters of `forward`."""
        arguments = self.arguments(inputs).items()
        return [leaf for name, value in arguments for leaf in leaves(value, name)]

    def input_names(self, inputs: Inputs) -> list[str]:
        """A name for each of `inputs.tensors()`."""
        return [name for name, leaf in self.named_inputs(inputs) if isinstance(leaf, Tensor)]

    def state(self) -> list[Tensor]:
        return tensors([read_slot(self.module, slot) for slot in self.effects.state])

    def dynamic_axes(self) -> list[list[int]] | None:
        """For each input tensor, the axes that change over the calls. None if their ranks do."""
        calls = [[tensor.shape for tensor in call.tensors()] for call in self.calls]
        if len({tuple(map(len, shapes)) for shapes in calls}) != 1:
            return None
        return [
            [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
            for shapes in zip(*calls, strict=True)
        ]

    def observe(self, output: Any, inputs: Inputs) -> Iterator[tuple[str, Any]]:
        """The leaves of the output, then the tensors that the call changed."""
        yield from leaves(output.output if isinstance(output, Trained) else output, "output")
        if isinstance(output, Trained):
            yield from output.gradients.items()
        if self.effects.changes_inputs:
            yield from self._changed_inputs(output, inputs)
        for slot in self.effects.state:
            held = leaves(read_slot(self.module, slot), f"self.{slot}")
            yield from ((name, leaf) for name, leaf in held if isinstance(leaf, Tensor))

    def _changed_inputs(self, output: Any, inputs: Inputs) -> Iterator[tuple[str, Any]]:
        """Those that changed in place come last, since a graph feeds them back by position."""
        # An object that has grown has moved the positions of the tensors after it.
        names = self.input_names(self.inputs if self.effects.objects else inputs)
        in_place = [names[position] for position in self.effects.inputs]
        returned = {id(holder) for holder in holders(output)}
        for argument, value in self.arguments(inputs).items():
            if argument in self.effects.objects and id(value) not in returned:
                for name, leaf in leaves(value, argument):
                    if isinstance(leaf, Tensor) and name not in in_place:
                        yield f"input {name}", leaf
        given = dict(self.named_inputs(inputs))
        yield from ((f"input {name}", given[name]) for name in in_place)

    def shared_memory(self, output: Any, inputs: Inputs) -> dict[str, str]:
        """For each output that lies in an input or in the module's data, which one."""
        given = zip(self.input_names(inputs), inputs.tensors(), strict=True)
        held = [(f"input {name}", tensor) for name, tensor in given]
        held += [
            pair
            for slot, value in read_slots(self.module).items()
            for pair in leaves(value, f"self.{slot}")
        ]
        # Of several in one storage, one that the call changes is the one that matters.
        changed = {name for name, _ in self.observe(output, inputs)}
        held.sort(key=lambda pair: pair[0] not in changed)
        owners = {_storage(leaf): name for name, leaf in reversed(held) if _storage(leaf)}
        returned = leaves(output.output if isinstance(output, Trained) else output, "output")
        return {name: owners[_storage(leaf)] for name, leaf in returned if _storage(leaf) in owners}

    def overlap(self, inputs: Inputs) -> str | None:
        """Says so if an input that a call changes has elements in common with another."""
        given = list(zip(self.input_names(inputs), inputs.tensors(), strict=True))
        for name, changed in (given[index] for index in self.effects.inputs if index < len(given)):
            for other_name, other in given:
                if other_name != name and _have_common_elements(changed, other):
                    return f"the inputs {name} and {other_name} overlap, and change in place"
        return None


def _storage(leaf: Any) -> int | None:
    is_plain = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided
    return (
        leaf.untyped_storage().data_ptr()
        if is_plain and not leaf.is_nested and leaf.numel()
        else None
    )


def _have_common_elements(a: Tensor, b: Tensor) -> bool:
    if not _storage(a) or _storage(a) != _storage(b):
        return False
    if a.dtype != b.dtype:
        return True
    marks = torch.zeros(a.untyped_storage().nbytes() // a.element_size(), dtype=torch.bool)
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def to_outcome(observed: Iterator[tuple[str, Any]] | list[tuple[str, Any]]) -> Outcome:
    """Copies to the CPU, so that a later call cannot change them. Numbers become tensors."""
    outcome: Outcome = {}
    queued: dict[str, Tensor] = {}
    for name, leaf in observed:
        if isinstance(leaf, Tensor):
            dense = leaf if leaf.layout == torch.strided else leaf.to_dense()
            if dense.is_cuda and dense.numel() <= _MOST_QUEUED_ELEMENTS:
                outcome[name] = queued[name] = dense.detach()
            else:
                outcome[name] = dense.detach().to("cpu", copy=True)
        elif isinstance(leaf, bool | int | float | numpy.ndarray | numpy.number | numpy.bool_):
            outcome[name] = torch.from_numpy(numpy.array(leaf))
        elif leaf is None or isinstance(leaf, str):
            outcome[name] = leaf
    return outcome | _downloaded_together(queued)


def _downloaded_together(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """A training step has hundreds, and on a shared GPU each wait costs a time slice."""
    streams = {torch.cuda.current_stream(each) for each in {x.device for x in values.values()}}
    for stream in streams:  # pinned memory cannot be freed once a kernel has failed
        stream.synchronize()
    pinned = {name: value.to("cpu", non_blocking=True) for name, value in values.items()}
    for stream in streams:
        stream.synchronize()
    return {name: value.clone() for name, value in pinned.items()}


def positional_names(module: nn.Module) -> list[str]:
    if names := getattr(type(module), "argument_names", None):  # a function's
        return names(module)
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
