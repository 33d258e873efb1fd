"""The data that a module holds: parameters, buffers and plain attributes, by dotted name."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from crosspath.capture.internals.names import registries
from crosspath.models.workload.tree import Structure, leaves, tensors

SCALARS = (bool, int, float, str, type(None))
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def read_slots(module: nn.Module) -> dict[str, Any]:
    return {
        f"{prefix}.{name}" if prefix else name: value
        for prefix, child in module.named_modules()
        for name, value in _own_slots(child)
    }


def read_slot(module: nn.Module, name: str) -> Any:
    owner, _, attribute = name.rpartition(".")
    return getattr(module.get_submodule(owner), attribute, None)


def write_slot(module: nn.Module, name: str, value: Any) -> None:
    # A function holds its tensors in closures and optimisers too.
    follow = getattr(type(module), "slot_replaced", None)
    old = read_slot(module, name) if follow else None
    _write(module, name, value)
    if follow:
        follow(module, name, old, value)


def _write(module: nn.Module, name: str, value: Any) -> None:
    prefix, _, attribute = name.rpartition(".")
    owner = module.get_submodule(prefix)
    # setattr would refuse a traced tensor as a parameter, and register a stray Parameter.
    for registry in registries(owner)[:2]:
        if attribute in registry:
            registry[attribute] = value
            return
    if isinstance(owner, torch.jit.ScriptModule):
        setattr(owner, attribute, value)
    else:
        vars(owner)[attribute] = value


def delete_slot(module: nn.Module, name: str) -> None:
    if _has_slot(module, name):
        owner, _, attribute = name.rpartition(".")
        delattr(module.get_submodule(owner), attribute)


def python_numbers(module: nn.Module) -> list[Callable[[], None]]:
    """What puts back the numbers that a training step keeps outside its slots, as they are now."""
    found = getattr(type(module), "python_numbers", None)
    return found(module) if found else []


class Checkpoint:
    """Puts some slots back as they were, keeping each tensor's identity and address."""

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self._module = module
        self._absent = [name for name in names if not _has_slot(module, name)]
        self._values = {name: read_slot(module, name) for name in names if name not in self._absent}
        self._structure = Structure(self._values)
        self._contents = [(tensor, tensor.clone()) for tensor in tensors(self._values)]
        self._numbers = python_numbers(module)
        # A step that accumulates gradients leaves them on its weights.
        weights = [tensor for tensor, _ in self._contents if isinstance(tensor, nn.Parameter)]
        self._gradients = [(weight, _cloned(weight.grad)) for weight in weights]

    def restore(self) -> None:
        for tensor, content in self._contents:
            tensor.copy_(content)
        for put_back in self._numbers:
            put_back()
        for weight, gradient in self._gradients:
            if gradient is None or weight.grad is None:
                weight.grad = _cloned(gradient)
            else:
                weight.grad.copy_(gradient)
        self._structure.restore()
        for name, value in self._values.items():
            write_slot(self._module, name, value)
        for name in self._absent:
            delete_slot(self._module, name)


class UnfilledSlots:
    """Attributes that hold no data yet, such as a buffer of None or an empty cache."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._filled = module, set(read_slots(module))
        self._values: dict[str, Structure] = {}
        for prefix, child in module.named_modules():
            if isinstance(child, torch.jit.ScriptModule):
                continue
            parameters, buffers, _ = registries(child)
            for attribute, value in (vars(child) | parameters | buffers).items():
                name = f"{prefix}.{attribute}" if prefix else attribute
                if name not in self._filled and attribute not in _MODULE_INTERNALS:
                    self._values[name] = Structure(value)

    def empty(self, keep: Collection[str] | None = None, state: Collection[str] = ()) -> None:
        """Undoes the calls that made tensors, or made `state`, in slots other than `keep`.

        A module's other new attributes go with those. Alone they stay, since such a flag can
        stand for work that is not undone, as transformers' does for its hooks.
        """
        slots = read_slots(self._module)
        new = slots.keys() - (self._filled if keep is None else keep)
        owners = {name.rpartition(".")[0] for name in new if name in state or tensors(slots[name])}
        for name in new:
            if name.rpartition(".")[0] in owners:
                self._empty(name)

    def _empty(self, name: str) -> None:
        if name in self._values:
            self._values[name].restore()
            write_slot(self._module, name, self._values[name].value)
        else:
            delete_slot(self._module, name)


def _cloned(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def _has_slot(module: nn.Module, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    return hasattr(module.get_submodule(owner), attribute)


def _own_slots(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
    if isinstance(module, torch.jit.ScriptModule):
        return
    for name, value in vars(module).items():
        if name not in _MODULE_INTERNALS and _is_data(value):
            yield name, value


def _is_data(value: Any) -> bool:
    if isinstance(value, (Tensor, numpy.ndarray, *SCALARS)):
        return True
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    if type(value) is dict:
        return all(isinstance(key, SCALARS) and _is_data(item) for key, item in value.items())
    # An object of the user's, such as a cache, counts when it holds tensors and nothing exotic.
    held = [leaf for _, leaf in leaves(value)]
    plain = (Tensor, torch.dtype, torch.device, *SCALARS)
    return any(isinstance(x, Tensor) for x in held) and all(isinstance(x, plain) for x in held)


def bytes_held(module: nn.Module) -> int:
    """Its weights, buffers and other tensors, with shared memory counted once."""
    dense = (tensor for tensor in tensors(read_slots(module)) if tensor.layout == torch.strided)
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in dense})
