"""The part of `tune` that runs in the user's program. A swap may need its path's packages."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from crosspath.base.errors import reason_for
from crosspath.base.secrets import learn_arguments, learn_environment
from crosspath.capture.internals.module_calls import around_calls
from crosspath.commands.tune.program.agent.returns import Returns
from crosspath.commands.tune.program.agent.sampling import Capture, Survey
from crosspath.commands.tune.program.agent.swapping import Swapping
from crosspath.commands.tune.program.records import PartOrder, ProgramReport
from crosspath.commands.watch.agent.components import Meter
from crosspath.commands.watch.records import Component

Listener = Survey | Capture | Swapping


class ProgramAgent:
    """With no `orders` it surveys every component. It reports once, as the process ends."""

    def __init__(
        self,
        write: Callable[[dict[str, Any]], None],
        orders: dict[str, dict[str, Any]],
        entries: list[str],
        returns: dict[str, Any] | None,
    ) -> None:
        self._write, self._entries, self._pid = write, entries, os.getpid()
        self._orders = {name: PartOrder(**order) for name, order in orders.items()}
        self._returns = Returns(**returns) if returns else None
        self._meter, self._compile_s = Meter(), 0.0
        # By component, and then by the name that each reports under.
        self._parts: dict[str, dict[str, Listener]] = {}
        # The threads that are in a component, and those that are in a method which calls one.
        self._in_component, self._in_entry = set[int](), set[int]()
        self._in_force = contextlib.ExitStack()
        self._in_force.enter_context(around_calls(self._on_call))
        learn_arguments(sys.orig_argv)
        learn_environment()
        atexit.register(self._report)

    def follow(self, module: str) -> None:
        for entry in (entry for entry in self._entries if entry.startswith(f"{module}:")):
            owner, name = entry.partition(":")[2].split(".")
            kind = getattr(sys.modules[module], owner)
            if callable(method := vars(kind).get(name)):
                setattr(kind, name, self._as_entry(method))

    def _as_entry(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def entry(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return method(*args, **kwargs)
            if (thread := threading.get_ident()) in self._in_entry | self._in_component:
                return method(*args, **kwargs)
            self._in_entry.add(thread)
            self._meter.now()
            try:
                result = method(*args, **kwargs)
            finally:
                self._in_entry.remove(thread)
            self._meter.now()
            return self._returned(result)

        return entry

    def _on_call(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or threading.get_ident() in self._in_component:
            return call(module, *args, **kwargs)
        self._in_component.add(thread := threading.get_ident())
        try:
            is_loading_data = torch.utils.data.get_worker_info() is not None
            component = None
            with self._guarded():
                component = None if is_loading_data else self._meter.component_of(module)
            if component is None:
                return call(module, *args, **kwargs)
            with self._meter.off_the_clock():
                parts = self._parts_of(component, module).values()
                listeners = [part.on_call(module, args, kwargs) for part in parts]
            started = self._meter.now(component)
            result = call(module, *args, **kwargs)
            seconds = self._meter.count(component, started)
            for on_return in filter(None, listeners):
                with self._meter.off_the_clock():
                    on_return(result, seconds)
            return result if thread in self._in_entry else self._returned(result)
        finally:
            self._in_component.remove(thread)

    def _parts_of(self, component: Component, module: nn.Module) -> dict[str, Listener]:
        if component.name not in self._parts:
            self._write({"calls_a_module": True})
            own: dict[str, Listener] = {} if self._orders else {component.name: Survey(module)}
            for name, order in self._orders.items():
                if order.component == component.name:
                    own[name] = self._obey(order, component, module)
            self._parts[component.name] = own
        return self._parts[component.name]

    def _obey(self, order: PartOrder, component: Component, module: nn.Module) -> Listener:
        if order.wanted:
            return Capture(module, component, order)
        started, swapping = time.perf_counter(), Swapping(module, order, self._meter)
        self._compile_s += time.perf_counter() - started if order.how else 0.0
        return swapping

    def _returned(self, result: Any) -> Any:
        if self._returns:
            with self._meter.off_the_clock(), self._guarded():
                self._returns.add(result)
        return result

    def _report(self) -> None:
        meter = self._meter
        if meter.first_call_at is None or os.getpid() != self._pid:
            return
        with self._guarded():
            parts = {
                name: part.finish() for own in self._parts.values() for name, part in own.items()
            }
            report = ProgramReport(
                meter.components,
                parts,
                meter.first_call_at,
                meter.work_s,
                self._compile_s,
                torch.get_num_threads(),
            )
            if self._returns:
                self._returns.finish(report)
            self._write({"report": dataclasses.asdict(report)})

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault of ours is reported, and never raised into the program."""
        try:
            yield
        except Exception as error:
            self._write({"failure": reason_for(error)})
