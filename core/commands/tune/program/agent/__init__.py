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
        self._parts: dict[str, Survey | Capture | Swapping | None] = {}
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
                part = self._part(component, module)
                on_return = part and part.on_call(module, args, kwargs)
            started = self._meter.now(component)
            result = call(module, *args, **kwargs)
            seconds = self._meter.count(component, started)
            if on_return:
                with self._meter.off_the_clock():
                    on_return(result, seconds)
            return result if thread in self._in_entry else self._returned(result)
        finally:
            self._in_component.remove(thread)

    def _part(self, component: Component, module: nn.Module) -> Survey | Capture | Swapping | None:
        if component.name in self._parts:
            return self._parts[component.name]
        self._write({"calls_a_module": True})
        part: Survey | Capture | Swapping | None = None
        if not self._orders:
            part = Survey(module)
        elif (order := self._orders.get(component.name)) and order.wanted:
            part = Capture(module, component, order)
        elif order:
            started = time.perf_counter()
            part = Swapping(module, order, self._meter)
            self._compile_s += time.perf_counter() - started if order.how else 0.0
        self._parts[component.name] = part
        return part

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
            parts = {name: part.finish() for name, part in self._parts.items() if part}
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
