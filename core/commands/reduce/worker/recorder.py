"""Records the torch calls of one eager run, whatever Python lies between them."""

import copy
import keyword
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils.weak import WeakIdKeyDictionary

from crosspath.base.frames import calling_site
from crosspath.capture.internals.names import in_func_transform
from crosspath.capture.sites import RunningModule
from crosspath.commands.reduce.worker.program import NAME, OpProgram, RecordedOp
from crosspath.models.workload.module_state import read_slots
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Target

_AS_WRITTEN = (
    bool,
    int,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.memory_format,
    torch.layout,
)


class _NoSource(Exception):
    """The call cannot be written down. Its results then come into the program as values."""


def record(
    workload: Workload, inputs: Inputs, target: Target, on_value: Callable[[Tensor], None]
) -> OpProgram:
    recorder = _Recorder(workload, inputs, on_value)
    needed = []
    try:
        with target.mixed_precision(), recorder:
            output = workload.module(*inputs.args, **inputs.kwargs)
        needed = [recorder.names[tensor] for tensor in tensors(output) if tensor in recorder.names]
    except Exception:
        if not recorder.ops:  # otherwise its last op is the one that eager refuses
            raise
    read = {name for op in recorder.ops for name in op.reads}
    values = {name: value for name, value in recorder.values.items() if name in read}
    constants = frozenset() if workload.train else frozenset(recorder.constants & read)
    return OpProgram(recorder.ops, values, constants, frozenset(needed))


class _Recorder(TorchFunctionMode):
    def __init__(
        self, workload: Workload, inputs: Inputs, on_value: Callable[[Tensor], None]
    ) -> None:
        self.ops: list[RecordedOp] = []
        self.names, self._count = WeakIdKeyDictionary(), 0
        self._running, self._on_value = RunningModule(workload.module), on_value
        slots, state = read_slots(workload.module), workload.effects.state
        self._weights = {id(t) for t in tensors([v for k, v in slots.items() if k not in state])}
        self.constants: set[str] = set()
        self.values = copy.deepcopy({self._new_name(t): t.detach() for t in inputs.tensors()})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_func_transform():  # what comes out of it comes into the program as values
            return func(*args, **kwargs)
        if func.__name__ == "__get__" and not isinstance(found := func(*args), Tensor):
            return found
        try:
            name, call = self._call(func, args, kwargs)
        except _NoSource:
            return func(*args, **kwargs)
        in_place = name == "setitem" or kwargs.get("inplace") or func.__name__ == f"{name}_"
        reads = tuple(dict.fromkeys(NAME.findall(call)))
        place = calling_site(), self._running()
        self.ops.append(
            RecordedOp(name, call, reads, (), reads[0] if in_place and reads else None, *place)
        )
        try:
            result = func(*args, **kwargs)
        except Exception:
            if not in_place:  # with no result it would be dead code, which any compiler drops
                self._count += 1
                never = f"t{self._count}"
                self.ops[-1] = RecordedOp(name, f"{never} = {call}", reads, (never,), None, *place)
            raise
        made = [result] if isinstance(result, Tensor) else result
        if in_place:
            self._on_value(args[0])
            return result
        self.ops.pop()
        if (
            isinstance(made, tuple | list)
            and made
            and all(isinstance(each, Tensor) for each in made)
        ):
            results = tuple(map(self._new_name, made))
            targets = ", ".join(results)
            if len(results) == 1 and not isinstance(result, Tensor):
                targets += ","
            self.ops.append(RecordedOp(name, f"{targets} = {call}", reads, results, None, *place))
            for each in made:
                self._on_value(each)
        return result

    def _new_name(self, tensor: Tensor) -> str:
        self._count += 1
        name = self.names[tensor] = f"t{self._count}"
        return name

    def _call(self, func: Any, args: Any, kwargs: Any) -> tuple[str, str]:
        """The op's name, and the call as Python."""
        full = resolve_name(func) or ""
        if func.__name__ == "__get__":
            return func.__self__.__name__, f"{self._written(args[0])}.{func.__self__.__name__}"
        if hasattr(func, "overloadpacket") or hasattr(func, "overloads"):
            full = f"torch.ops.{func}"
        elif not full and hasattr(Tensor, func.__name__) and args and isinstance(args[0], Tensor):
            full = f"torch.Tensor.{func.__name__}"
        if not full.startswith("torch.") or "out" in kwargs or any(map(keyword.iskeyword, kwargs)):
            raise _NoSource
        name = func.__name__.partition(".")[0].strip("_")
        if name in ("getitem", "setitem"):
            key = args[1] if isinstance(args[1], tuple) and args[1][1:] else [args[1]]
            item = f"{self._written(args[0])}[{', '.join(map(self._index, key))}]"
            return name, f"{item} = {self._written(args[2])}" if name == "setitem" else item
        given = [*map(self._written, args), *(f"{k}={self._written(v)}" for k, v in kwargs.items())]
        if full.startswith("torch.Tensor."):
            full = f"{given.pop(0)}.{full.removeprefix('torch.Tensor.')}"
        return name, f"{full}({', '.join(given)})"

    def _index(self, key: Any) -> str:
        if not isinstance(key, slice):
            return self._written(key)
        parts = (
            "" if part is None else self._written(part) for part in (key.start, key.stop, key.step)
        )
        return ":".join(parts).removesuffix(":")

    def _written(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if value not in self.names:
                is_weight = id(value) in self._weights
                self.values[self._new_name(value)] = (
                    value.detach() if is_weight else value.detach().clone()
                )
                self.constants |= {self.names[value]} if is_weight else set()
            return self.names[value]
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, torch.device):
            return repr(str(value))
        if isinstance(value, slice):
            return f"slice{self._written((value.start, value.stop, value.step))}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self._written, value))
            if isinstance(value, list):
                return f"[{items}]"
            return f"({items},)" if len(value) == 1 else f"({items})"
        if isinstance(value, _AS_WRITTEN) and not NAME.search(repr(value)):
            return "..." if value is ... else repr(value)
        raise _NoSource
