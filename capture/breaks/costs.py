"""What each break costs: the ops that it leaves outside graphs, their time, and waits for a GPU."""

import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from crosspath.base.frames import calling_site
from crosspath.capture.internals import names
from crosspath.capture.internals.aten_cost import op_name
from crosspath.capture.internals.dynamo_hooks import Place, Stop
from crosspath.capture.kernels.launches import OpCounter
from crosspath.records.breaks import Cost

_IN_GRAPH = ("<graph>", 0)


@dataclass
class _Spent:
    ops: int = 0
    seconds: float = 0.0
    waits: int = 0


class OpMeter(OpCounter):
    """Times each op that runs outside a graph, and charges it to the break that left it there.

    An op of the backward pass goes where its forward op went.
    """

    def __init__(self) -> None:
        super().__init__()
        # By the model's line that ran them.
        self.outside = Counter[Place | None]()
        self.in_graphs = 0
        self._graphs_running = 0
        self._spent: dict[Place, _Spent] = defaultdict(_Spent)
        self._by_line: dict[Place, Place] = {}
        self._by_function: dict[tuple[str, str, int], Place] = {}
        self._by_step: dict[int, Place | None] = {}
        self._used_gpu = self._is_on = False

    def blame(self, place: Place, stop: Stop, code: CodeType) -> None:
        self._by_line[place] = place
        for frame in stop.stack:
            self._by_line.setdefault((frame.filename, frame.lineno or 0), place)
        if stop.cost != "resumed":
            self._by_function.setdefault(_name(code), place)

    def take_costs(self) -> dict[Place, Cost]:
        """Since they were last taken."""
        costs = {
            place: Cost(spent.ops, 1000 * spent.seconds, spent.waits if self._used_gpu else None)
            for place in dict.fromkeys(self._by_line.values())
            for spent in [self._spent[place]]
        }
        self._spent.clear()
        self._by_step.clear()
        return costs

    def run_graph(self, graph: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        self._graphs_running += 1
        first = names.latest_step() + 1
        try:
            return graph(*inputs)
        finally:
            self._graphs_running -= 1
            if self._is_on:
                self._by_step |= dict.fromkeys(range(first, names.latest_step() + 1), _IN_GRAPH)

    def __enter__(self) -> Any:
        self._is_on = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._is_on = False
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Views too: they do no work, but their backward steps do.
        if not self._graphs_running and names.running_step() is None:
            step = names.latest_step()
            if step not in self._by_step:
                self._by_step[step] = self._culprit()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        step = names.running_step()
        forward = None if step is None else self._by_step.get(step)
        if self._graphs_running or forward is _IN_GRAPH:
            self.in_graphs += 1
            return op(*args, **kwargs)
        site = calling_site()
        # Dynamo's guards run from a string, and some of them call ops.
        if site and site[0] == "<string>" and _is_in_guard():
            return op(*args, **kwargs)
        self.outside[site] += 1
        place = forward or self._culprit()
        if place is None:
            return op(*args, **kwargs)
        spent = self._spent[place]
        spent.ops += 1
        on_gpu = torch.cuda.is_initialized()
        self._used_gpu |= on_gpu
        wait = torch.cuda.synchronize if on_gpu else lambda: None
        wait()
        start = time.perf_counter()
        result = op(*args, **kwargs)
        wait()
        spent.seconds += time.perf_counter() - start
        spent.waits += makes_host_wait(op, args, kwargs, result)
        return result

    def _culprit(self) -> Place | None:
        """The nearest function that a break made Dynamo skip, or else the nearest broken line."""
        for frame, line in traceback.walk_stack(sys._getframe()):
            here = (frame.f_code.co_filename, line)
            if self._by_line.get(here) == here:
                return here
            if found := self._by_function.get(_name(frame.f_code)) or self._by_line.get(here):
                return found
        return None


def makes_host_wait(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """The host needs a value or a size from the device, or copies to or from it and blocks."""
    given = _tensors([*args, *kwargs.values()])
    name, tags = op_name(op), getattr(op, "tags", ())
    if name in ("_to_copy", "copy_"):
        blocks = not (kwargs.get("non_blocking") or any(value is True for value in args))
        return blocks and len({tensor.is_cpu for tensor in given + _tensors([result])}) > 1
    if name == "index":
        return any(t.dtype == torch.bool and not t.is_cpu for t in _tensors(args[1]))
    needs_data = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    return needs_data and kwargs.get("output_size") is None and not all(t.is_cpu for t in given)


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _is_in_guard() -> bool:
    """A program given by `python -c` is "<string>" too."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    innermost = next(frame for frame in frames if frame.f_code.co_filename == "<string>")
    return innermost.f_globals.get("__name__") != "__main__"


def _name(code: CodeType) -> tuple[str, str, int]:
    """The same for a function's own code and for Dynamo's rewrite of it."""
    return code.co_filename, code.co_name, code.co_firstlineno
