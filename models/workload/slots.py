"""The data that a module holds: parameters, buffers and plain attributes, by dotted name."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from crosspath.capture.internals.names import registries
from crosspath.models.workload.tree import leaves, map_tensors, tensors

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


class Checkpoint:
    """Puts some slots back as they were, keeping each tensor's identity and address."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        self._module = module
        self._values = _same_tensors({name: read_slot(module, name) for name in names})
        self._contents = [(tensor, tensor.clone()) for tensor in tensors(self._values)]

    def restore(self) -> None:
        for tensor, content in self._contents:
            tensor.copy_(content)
        for name, value in _same_tensors(self._values).items():
            write_slot(self._module, name, value)


def _same_tensors(values: dict[str, Any]) -> dict[str, Any]:
    return map_tensors(values, lambda tensor: tensor)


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
