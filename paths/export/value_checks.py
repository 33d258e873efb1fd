"""Puts eager's checks of indices into a graph that is to ship.

ONNX Runtime and Inductor count a negative token ID from the end of the table, XLA clamps an index
that is out of range, and a GPU kernel ends its device's context. So the graph tests each index,
goes on with a harmless one, and gives a flag on which its caller raises.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from crosspath.base.errors import Unsupported
from crosspath.base.frames import calling_site
from crosspath.models.workload.tree import tensors

_LOOKUPS = ("embedding", "embedding_bag")
# Each takes (input, dim, index).
_ALONG_A_DIM = (
    *("gather", "index_select", "index_add", "index_copy", "index_reduce", "index_fill"),
    *("scatter", "scatter_add", "scatter_reduce"),
)
_SUBSCRIPTS = ("getitem", "setitem", "index", "index_put")
_LOSSES = ("cross_entropy", "nll_loss")


class CheckingValues(TorchFunctionMode):
    def __init__(self, names: Sequence[str], inputs: Sequence[Tensor]) -> None:
        # By `id`, so the tensors are kept too.
        self._names = {id(x): (name, x) for name, x in zip(names, inputs, strict=True)}
        # For each requirement in words, whether it was broken.
        self.broken: dict[str, Tensor] = {}

    def flags(self) -> Tensor:
        return torch.stack(list(self.broken.values()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # no flag can leave a branch of `torch.cond`
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        args, kwargs = list(args), dict(kwargs or {})
        if name == "assert_async":
            said = _argument(args, kwargs, 1, "assert_msg") or f"the assertion{_where()} holds"
            self._require(said, args[0].bool())
            return None
        self._check_call(name, args, kwargs)
        return func(*args, **kwargs)

    def _check_call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        def given(position: int, *keys: str) -> Any:
            return _argument(args, kwargs, position, *keys)

        def check(position: int, key: str, size: Any, **how: Any) -> None:
            holder: Any = args if position < len(args) else kwargs
            place = position if holder is args else key
            holder[place] = self._in_range(holder[place], size, **how)

        source = given(0, "input", "self")
        if name in _LOOKUPS and _is_index(source):
            check(0, "input", given(1, "weight").shape[0])
        elif name in _LOOKUPS:  # torch's own functions take the table first
            check(1, "indices", given(0, "weight").shape[0])
        elif name in _ALONG_A_DIM and source.ndim:
            check(2, "index", source.shape[given(1, "dim")], from_end=name == "index_fill")
        elif name in ("take", "take_along_dim"):
            dim = given(2, "dim")
            size = source.numel() if dim is None else source.shape[dim]
            check(1, "index" if name == "take" else "indices", size, from_end=True)
        elif name == "one_hot" and (classes := given(1, "num_classes")) is not None:
            if not isinstance(classes, int) or classes > 0:
                check(0, "input", classes)
        elif name in _LOSSES:
            ignored = kwargs.get("ignore_index", -100)
            check(1, "target", source.shape[min(1, source.ndim - 1)], ignored=ignored)
        elif name in _SUBSCRIPTS and len(args) > 1 and tensors(args[1]):
            args[1] = self._subscript(source, args[1], none_skips=name.startswith("index"))

    def _subscript(self, source: Tensor, subscript: Any, none_skips: bool) -> Any:
        """To Python None adds an axis, and to ATen's ops it skips one."""
        is_several = isinstance(subscript, tuple | list)
        parts = list(subscript) if is_several else [subscript]

        def axes_taken(part: Any) -> int:
            if isinstance(part, Tensor) and not _is_index(part):  # a mask
                return part.ndim
            if part is None:
                return int(none_skips)
            return 0 if part is Ellipsis or isinstance(part, bool) else 1

        axis, left_over = 0, source.ndim - sum(map(axes_taken, parts))
        for position, part in enumerate(parts):
            if _is_index(part):
                parts[position] = self._in_range(part, source.shape[axis], from_end=True)
            axis += left_over if part is Ellipsis else axes_taken(part)
        return type(subscript)(parts) if is_several else parts[0]

    def _in_range(
        self, index: Any, size: Any, from_end: bool = False, ignored: int | None = None
    ) -> Any:
        # A flag cannot leave `vmap` either.
        if not _is_index(index) or torch.func.debug_unwrap(index) is not index:
            return index
        lowest = -size if from_end else 0
        fits = (index >= lowest) & (index < size)
        if ignored is not None:
            fits = fits | (index == ignored)
        if id(index) in self._names and isinstance(size, int):
            self._require(f"{self._names[id(index)][0]} is from {lowest} to {size - 1}", fits)
        else:
            self._require(f"each index{_where()} is in range", fits)
        return torch.where(fits, index, torch.zeros_like(index))

    def _require(self, requirement: str, holds: Tensor) -> None:
        count = (~holds).sum()
        self.broken[requirement] = (
            self.broken[requirement] + count if requirement in self.broken else count
        )


def refuse_unchecked_indices(graph: torch.fx.GraphModule) -> None:
    """No flag can leave `torch.cond` or `torch.while_loop`, so an index there cannot ship."""
    for owner in graph.modules():
        if not isinstance(owner, torch.fx.GraphModule):
            continue
        for node in owner.graph.nodes:
            if (kind := _op_name(node)) in ("cond", "while_loop"):
                names = (part.target for part in node.all_input_nodes if part.op == "get_attr")
                for name in names:
                    _refuse_indices_in(getattr(owner, str(name)), kind)


def _refuse_indices_in(body: Any, kind: str) -> None:
    if isinstance(body, torch.fx.GraphModule):
        for node in body.graph.nodes:
            takes_indices = _op_name(node) in (
                *_LOOKUPS,
                *_ALONG_A_DIM,
                "index",
                "index_put",
                "take",
            )
            given = (part.meta.get("val") for part in node.all_input_nodes)
            if takes_indices and any(map(_is_index, given)):
                raise Unsupported(
                    f"a loader could not check the indices of {_op_name(node)} inside "
                    f"torch.{kind}; move that op out of it"
                )


def _op_name(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def _argument(args: list[Any], kwargs: dict[str, Any], position: int, *keys: str) -> Any:
    if position < len(args):
        return args[position]
    return next((kwargs[key] for key in keys if key in kwargs), None)


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _where() -> str:
    site = calling_site()
    return f" at {Path(site[0]).name}:{site[1]}" if site else ""
