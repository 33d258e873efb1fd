"""torch's functional collectives: making them, and knowing one on sight.

These private ops are what torch's tensor-parallel API runs, and what Inductor compiles. Unlike
their Python wrappers, they keep their names between releases, and export with no process group.
"""

from typing import Any

import torch
from torch import Tensor

NAMESPACE = "_c10d_functional"
_OPS = getattr(torch.ops, NAMESPACE)
_KINDS = {
    "all_reduce": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "broadcast": "broadcast",
}


def all_reduce(x: Tensor, group: str) -> Tensor:
    return _OPS.wait_tensor(_OPS.all_reduce(x.contiguous(), "sum", group))


def all_gather(x: Tensor, ranks: int, group: str) -> Tensor:
    """Along the first axis."""
    return _OPS.wait_tensor(_OPS.all_gather_into_tensor(x.contiguous(), ranks, group))


def reduce_scatter(x: Tensor, ranks: int, group: str) -> Tensor:
    """Along the first axis."""
    return _OPS.wait_tensor(_OPS.reduce_scatter_tensor(x.contiguous(), "sum", ranks, group))


def kind_of(op: Any) -> str | None:
    """None for an op that is no collective."""
    if getattr(op, "namespace", None) != NAMESPACE:
        return None
    return next((kind for start, kind in _KINDS.items() if op.__name__.startswith(start)), None)


def waited_for(result: Any) -> Any:
    """A collective only starts its exchange. Waiting a second time, later, does no harm."""
    for tensor in _tensors(result):
        _OPS.wait_tensor(tensor)
    return result


def message_bytes(operand: Any, result: Any) -> int:
    return max(sum(tensor.nbytes for tensor in _tensors(side)) for side in (operand, result))


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else list(value)
