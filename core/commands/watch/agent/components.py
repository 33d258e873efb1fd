"""A program's components: the modules that no other module calls, with their share of its time."""

import contextlib
import itertools
import sys
import time
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from crosspath.base.frames import is_model_code
from crosspath.commands.watch.records import Component

MOST_COMPONENTS = 64
# From an object to a module, through a pipeline.
_DEEPEST = 2


class Meter:
    """Its clock runs from the first call of a model to the last, but not during our own work."""

    def __init__(self) -> None:
        self.components: list[Component] = []
        self.first_call_at: float | None = None
        self.work_s = 0.0
        self._by_module: dict[int, Component] = {}
        self._started = self._paused_s = 0.0

    def component_of(self, module: nn.Module) -> Component | None:
        """None for a layer such as a softmax, which a program may make anew for each call."""
        if id(module) not in self._by_module and len(self.components) < MOST_COMPONENTS:
            weights = itertools.chain(module.parameters(), module.buffers())
            first = next(weights, None)
            if first is None and type(module).__module__.startswith("torch."):
                return None
            with self.off_the_clock():
                component = _locate(module, {each.name for each in self.components})
            component.device = "cpu" if first is None else str(first.device)
            self.components.append(self._by_module.setdefault(id(module), component))
            weakref.finalize(module, self._by_module.pop, id(module), None)
        return self._by_module.get(id(module))

    def now(self, component: Component | None = None) -> float:
        """Once the component's device has finished."""
        if component and component.device not in ("cpu", "meta"):
            torch.accelerator.synchronize(component.device)
        moment = time.perf_counter() - self._paused_s
        if self.first_call_at is None:
            self.first_call_at, self._started = time.time(), moment
        self.work_s = moment - self._started
        return moment

    def count(self, component: Component, started: float) -> float:
        seconds = self.now(component) - started
        component.calls += 1
        component.seconds += seconds
        return seconds

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        paused_s, start = self._paused_s, time.perf_counter()
        try:
            yield
        finally:
            self._paused_s = paused_s + time.perf_counter() - start


def _locate(module: nn.Module, taken: set[str]) -> Component:
    """By the outermost object that holds it: one whose method is running, or else a variable."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    frames = [frame for frame in frames if is_model_code(frame.f_code.co_filename)]
    selves = ((frame, frame.f_locals.get("self")) for frame in frames)
    methods = [(f, held, path) for f, held in selves if (path := _path(held, module)) is not None]
    variables = [
        (name, value)
        for frame in frames
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]
        if name != "self" and not name.startswith("_")
    ]
    holders = [(held, path) for _, held, path in methods[:1]]
    for value in (value for _, value in variables if issubclass(type(value), nn.Module)):
        holders += [(value, path)] if (path := _path(value, module)) is not None else []
    root, path = max(holders, key=lambda pair: len(pair[1]), default=(module, []))
    first = next((name for name, value in variables if value is root), type(root).__name__)
    plain = ".".join([first, *path])
    names = itertools.chain([plain], (f"{plain} #{n}" for n in itertools.count(2)))
    entry = next(filter(None, (_entry(frame) for frame, *_ in methods)), None)
    name = next(name for name in names if name not in taken)
    return Component(name, path, type(module).__name__, entry)


def _path(holder: Any, module: nn.Module, depth: int = _DEEPEST) -> list[str] | None:
    if issubclass(type(holder), nn.Module):
        inside = holder.named_modules() if hasattr(holder, "training") else ()
        name = next((name for name, each in inside if each is module), None)
        return None if name is None else [*filter(None, name.split("."))]
    if not depth or not type(holder).__dictoffset__ or issubclass(type(holder), type | type(sys)):
        return None
    for name, value in list(vars(holder).items()):
        if (path := _path(value, module, depth - 1)) is not None:
            return [name, *path]
    return None


def _entry(frame: FrameType) -> str | None:
    """A method that can be found as its module is imported, such as `generate`."""
    module, method = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    is_found = module in sys.modules and module != "__main__" and method.count(".") == 1
    return f"{module}:{method}" if is_found and not method.endswith(".__init__") else None
