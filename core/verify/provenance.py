"""Where each value of an eager call comes from: through which precision, and at which line."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from crosspath.base.frames import calling_site, file_and_line
from crosspath.capture.internals.names import running_step, tree_leaves
from crosspath.capture.internals.op_schemas import OpMode, written_by
from crosspath.capture.internals.patching import wrapped

# From the finest. None is for a value that went through neither.
_HALVES = (None, torch.float16, torch.bfloat16)


@contextlib.contextmanager
def noting_autocast(device: torch.device) -> Iterator[list[str]]:
    """Gives the half types to which the code inside it autocasts."""
    found: list[str] = []

    def enter(original: Any, autocast: Any) -> Any:
        entered, dtype = original(autocast), torch.get_autocast_dtype(device.type)
        if torch.is_autocast_enabled(device.type) and dtype in _HALVES:
            found.append(str(dtype).removeprefix("torch."))
        return entered

    with wrapped(torch.autocast, "__enter__", enter):
        yield found


class Precisions(OpMode):
    """Follows half precision from each op's operands to its results."""

    def __init__(self) -> None:
        super().__init__()
        self._levels = WeakKeyDictionary[Any, int]()
        # Of what has left torch as a Python number, and so can be in anything after.
        self._escaped = 0

    def lowest(self, value: Tensor) -> str | None:
        dtype = _HALVES[self._level(value)]
        return str(dtype).removeprefix("torch.") if dtype else None

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        operands = _tensors((args, kwargs))
        if level := max([self._escaped, *map(self._level, operands)]):
            if isinstance(result, float):
                self._escaped = level
            for tensor in _changed(op, args, kwargs, result):
                self._levels[_memory_of(tensor)] = level
        return result

    def _level(self, tensor: Tensor) -> int:
        own = _HALVES.index(tensor.dtype) if tensor.dtype in _HALVES else 0
        return max(own, self._levels.get(_memory_of(tensor), 0))


@dataclass(frozen=True)
class Moment:
    """How many ops came before it, and the model's line, as FILE:LINE."""

    ops: int = 0
    line: str | None = None


class Lines(OpMode):
    """Notes where each tensor is first read and last written."""

    def __init__(self) -> None:
        super().__init__()
        self._ops, self.backward_starts = 0, 0
        self._read, self._written = (WeakKeyDictionary[Any, Moment]() for _ in range(2))

    def first_read(self, tensor: Tensor) -> Moment:
        return self._read.get(_memory_of(tensor), Moment())

    def last_written(self, tensor: Tensor) -> Moment:
        return self._written.get(_memory_of(tensor)) or self.first_read(tensor)

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, site = op(*args, **kwargs), calling_site()
        self._ops += 1
        if running_step() is not None:
            self.backward_starts = self.backward_starts or self._ops
        now = Moment(self._ops, site and file_and_line(site))
        for tensor in _tensors((args, kwargs)):
            self._read.setdefault(_memory_of(tensor), now)
        for tensor in _changed(op, args, kwargs, result):
            self._written[_memory_of(tensor)] = now
        return result


def _changed(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    """What the op made or wrote to. A view is neither."""
    made = [] if getattr(op, "is_view", False) else _tensors(result)
    return [*made, *written_by(op, args, kwargs)]


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _memory_of(tensor: Tensor) -> Any:
    """All tensors without a storage, such as sparse ones, count as one."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return Tensor
