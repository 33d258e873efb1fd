"""Tensors inside nested values.

PyTorch's pytree stops at any class that was not registered with it, and users' inputs and
outputs are full of those: dataclasses, caches, plain objects.
"""

import copy
import dataclasses
import enum
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def leaves(value: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything that holds nothing further, named as Python would reach it: `name['a'][0].b`."""
    if id(value) in above:
        return
    children = _children(value)
    if children is None:
        yield name, value
        return
    by_index = isinstance(value, Mapping | list | tuple)
    for key, child in children.items():
        step = f"[{key!r}]" if by_index else f".{key}"
        yield from leaves(child, name + step, (*above, id(value)))


def tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def holders(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """Everything that holds something further."""
    children = None if id(value) in above else _children(value)
    if children is not None:
        yield value
        for child in children.values():
            yield from holders(child, (*above, id(value)))


class Structure:
    """What the containers and objects in a value hold now. It copies no tensor."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._held = [(holder, _children(holder) or {}) for holder in holders(value)]

    def has_changed(self) -> bool:
        return not all(_holds(holder, children) for holder, children in self._held)

    def restore(self) -> None:
        for holder, children in self._held:
            if _holds(holder, children):
                continue
            if isinstance(holder, list):
                holder[:] = children.values()
            elif isinstance(holder, MutableMapping) or hasattr(holder, "__dict__"):
                table = holder if isinstance(holder, MutableMapping) else vars(holder)
                table.clear()
                table.update(children)
            else:
                for name, child in children.items():
                    object.__setattr__(holder, name, child)


def _holds(holder: Any, children: dict[Any, Any]) -> bool:
    now = _children(holder) or {}
    return now.keys() == children.keys() and all(_same(now[key], children[key]) for key in now)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def form(leaf: Any) -> str:
    """`float32[2, 3]` for a tensor, a digest for text, and the repr of anything else."""
    if isinstance(leaf, str):  # it can be a prompt, and forms are shown and stored
        return f"str#{hashlib.sha256(ascii(leaf).encode()).hexdigest()[:8]}"
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return repr(leaf)


def map_tensors(value: Any, change: Callable[[Tensor], Any], above: tuple[int, ...] = ()) -> Any:
    """A copy of the containers, with `change` applied to tensors in the order of `leaves`."""
    if isinstance(value, Tensor):
        return change(value)
    children = None if id(value) in above else _children(value)
    if children is None:
        return value
    if not isinstance(value, list | tuple | dict) and not tensors(value):
        return value
    mapped = {k: map_tensors(v, change, (*above, id(value))) for k, v in children.items()}
    if isinstance(value, tuple):
        items = list(mapped.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return mapped
    clone = copy.copy(value)
    for key, child in mapped.items():
        if isinstance(clone, MutableMapping | list):
            clone[key] = child
        else:
            object.__setattr__(clone, key, child)  # also passes a frozen dataclass
    return clone


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Tensor | type | enum.Enum) or callable(value) or inspect.ismodule(value):
        return None
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if type(value).__module__.partition(".")[0] == "torch" or not hasattr(value, "__dict__"):
        return None
    return dict(vars(value))
