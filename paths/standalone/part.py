"""One kind of call of a module, as a function from tensors to tensors.

A plan is plain data. It has the call's form, which is all of it but its tensors' sizes and values,
and the form of what the call returns and leaves in its arguments, such as a cache object.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# ("tensor", number), ("held", number), ("value", class, value), ("new", class, items), or
# ("opaque", class) for an object that cannot be built again, and that the call must not read.
Node = tuple[Any, ...]
Plan = dict[str, Any]
VALUES = (type(None), bool, int, float, str, type, enum.Enum, torch.dtype, torch.device, torch.Size)
# A deep decoder's call has over a hundred tensors, which takes long to write out.
as_text = functools.lru_cache(256)(repr)


class Outside(ValueError):
    """A call is not of the kind that was verified."""


class Opaque:
    def __init__(self, kind: type) -> None:
        self.opaque_kind = kind.__name__

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise Outside(f"it reads a {self.opaque_kind} among its arguments")

    __getattr__ = __bool__ = __iter__ = __len__ = __getitem__ = __eq__ = __call__


def is_opaque(value: Any) -> bool:
    if isinstance(value, list):  # such as a tokenizer's, with an item for each row
        return bool(value) and all(map(is_opaque, value))
    if isinstance(value, (*VALUES, Tensor, tuple, dict)):
        return False
    is_plain = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
    return callable(value) or not is_plain


class Describer:
    """Numbers the tensors and the objects that it meets, so that it knows them again."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.holders: list[Any] = []
        self._known: dict[int, Node] = {}

    def node(self, value: Any) -> Node:
        if isinstance(value, VALUES):
            return "value", type(value), value
        if known := self._known.get(id(value)):
            return known
        if isinstance(value, Tensor):
            self._known[id(value)] = "tensor", len(self.tensors)
            self.tensors.append(value)
            return self._known[id(value)]
        node: Node = "opaque", type(value)
        if not is_opaque(value):
            node = "new", type(value), self.items(value)
        if not isinstance(value, tuple):
            self._known[id(value)] = "held", len(self.holders)
            self.holders.append(value)
        return node

    def items(self, holder: Any) -> tuple[tuple[Any, Node], ...]:
        return tuple((key, self.node(child)) for key, child in children(holder).items())


def children(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    return vars(holder)


def describe_call(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Describer]:
    found = Describer()
    try:
        node = found.node((tuple(args), tuple(kwargs.items())))
    except RecursionError:
        raise Outside("one of its arguments holds itself") from None
    kinds = tuple((type(x), x.layout, x.dtype, x.ndim, x.device) for x in found.tensors)
    device = next((x.device.type for x in found.tensors if not x.is_cpu), "cpu")
    autocast = torch.is_autocast_enabled(device) and (device, torch.get_autocast_dtype(device))
    return (node, as_text(kinds), autocast, module.training), found


def build(node: Node, tensors: Sequence[Tensor], holders: list[Any]) -> Any:
    if node[0] == "value":
        return node[2]
    if node[0] == "opaque":
        holders.append(Opaque(node[1]))
        return holders[-1]
    if node[0] != "new":
        return (tensors if node[0] == "tensor" else holders)[node[1]]
    kind: Any = node[1]
    items = {key: build(child, tensors, holders) for key, child in node[2]}
    if issubclass(kind, tuple):
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    if issubclass(kind, list):
        made = kind(items.values())
    elif issubclass(kind, dict):
        made = kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)
    else:
        made = object.__new__(kind)
        for key, value in items.items():
            object.__setattr__(made, key, value)
    holders.append(made)
    return made


def collect(node: Node, value: Any, tensors: list[Tensor], holders: list[Any]) -> None:
    """Adds the new tensors in `value`. All else in it has to be as `node` says."""
    if node[0] == "value":
        fits = type(value) is node[1] and value == node[2]
    elif node[0] == "held":
        fits = value is holders[node[1]]
    elif node[0] == "tensor":
        if node[1] == len(tensors):
            tensors.append(value)
        fits = isinstance(value, Tensor) and value is tensors[node[1]]
    elif node[0] == "opaque":
        raise Outside(f"it makes a {node[1].__name__}")
    elif fits := type(value) is node[1]:
        collect_items(node[2], value, tensors, holders)
        if not isinstance(value, tuple):
            holders.append(value)
    if not fits:
        raise Outside("its results are of another form")


def collect_items(items: Any, holder: Any, tensors: list[Tensor], holders: list[Any]) -> None:
    held = children(holder)
    if len(held) != len(items) or not all(key in held for key, _ in items):
        raise Outside("its results are of another form")
    for key, node in items:
        collect(node, held[key], tensors, holders)


def run_flat(forward: Callable[..., Any], plan: Plan, given: Sequence[Tensor]) -> tuple[Any, ...]:
    """The tensors that the call makes. One that it only hands on is not among them."""
    (node, _, autocast, _), (output, contents) = plan["form"], plan["results"]
    tensors = list(given)
    holders: list[Any] = []
    args, kwargs = build(node, tensors, holders)
    with torch.autocast(*autocast) if autocast else contextlib.nullcontext():
        collect(output, forward(*args, **dict(kwargs)), tensors, holders)
    for number, items in enumerate(contents):
        if items is not None:
            collect_items(items, holders[number], tensors, holders)
    return tuple(tensors[len(given) :])


def as_returned(plan: Plan, call: Describer, made: Sequence[Tensor]) -> Any:
    """Also leaves in the caller's objects what the module would have."""
    (output, contents), tensors = plan["results"], [*call.tensors, *made]
    result = build(output, tensors, call.holders)
    for holder, items in zip(call.holders, contents, strict=False):
        if items is None:
            continue
        now = {key: build(node, tensors, call.holders) for key, node in items}
        if isinstance(holder, list):
            holder[:] = now.values()
            continue
        held = children(holder)
        for key in held.keys() - now.keys():
            del held[key]
        for key, value in now.items():
            held[key] = value
    return result


class Part(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, plan: Plan) -> None:
        super().__init__()
        self.module, self.plan, self.training = module, plan, module.training

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return run_flat(self.module, self.plan, tensors)

    def argument_names(self) -> list[str]:
        return list(self.plan["names"])
