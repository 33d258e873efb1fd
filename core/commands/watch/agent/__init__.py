"""The part of `watch` that runs in the user's own process. It needs torch and nothing else."""

import contextlib
import dataclasses
import functools
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crosspath.base.errors import reason_for
from crosspath.base.secrets import learn_arguments
from crosspath.commands.watch.records import Event

if TYPE_CHECKING:
    from crosspath.commands.watch.agent.saving import Capturer


class WatchAgent(contextlib.ExitStack):
    """Gives `write` each event as plain data, as soon as it happens."""

    def __init__(
        self,
        write: Callable[[dict[str, Any]], None],
        root: str,
        started: float,
        cost: bool,
        capture: str | None,
        keys: str | None,
    ) -> None:
        super().__init__()
        self._write, self._root, self._started = write, Path(root), started
        self._cost, self._capture, self._keys = cost, capture, keys
        self._capturer: Capturer | None = None
        self._eager_hooks = contextlib.ExitStack()
        self._followed: set[str] = set()
        learn_arguments(sys.orig_argv)

    def follow(self, module: str) -> None:
        """Called once the program has imported "torch", and again for "torch._dynamo"."""
        if module in self._followed:
            return
        self._followed.add(module)
        if module == "torch":
            self._follow_torch()
        else:
            self._follow_dynamo()

    def tell(self, event: Event) -> None:
        self._write({k: v for k, v in dataclasses.asdict(event).items() if v is not None})

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """A fault of ours is reported, and never raised into the program."""

        @functools.wraps(hook)
        def call(*args: Any) -> Any:
            try:
                return hook(*args)
            except Exception as error:
                self.tell(Event(failure=reason_for(error)))
                return None

        return call

    def _follow_torch(self) -> None:
        import torch

        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        self.tell(Event(versions=versions))
        if self._capture:
            from crosspath.capture.internals.module_calls import outermost_calls
            from crosspath.commands.watch.agent.saving import Capturer

            self._capturer = Capturer(Path(self._capture), self.tell)
            self.callback(self._capturer.tell_counts)
            after = torch.nn.modules.module.register_module_forward_hook
            hooks = self.enter_context(self._eager_hooks)
            hooks.callback(outermost_calls(self.guarded(self._capturer.on_eager_call)).remove)
            hooks.callback(after(self.guarded(self._capturer.on_eager_return)).remove)

    def _follow_dynamo(self) -> None:
        from crosspath.capture.internals import program_hooks as hooks
        from crosspath.commands.watch.agent.rank import own_rank
        from crosspath.commands.watch.agent.startup import Startup
        from crosspath.commands.watch.agent.tracing import ProgramTracing
        from crosspath.commands.watch.agent.uncompiled import UncompiledCounter

        self.follow("torch")
        startup = self.enter_context(Startup(self._keys))

        def tell(event: Event) -> None:
            if event.compile:
                stall = startup.explained(event.compile, tracing.whereabouts, own_rank())
                event = dataclasses.replace(event, compile=stall)
            self.tell(event)

        uncompiled = UncompiledCounter(self._root, self.tell)
        self.callback(uncompiled.tell)
        self.enter_context(hooks.UncompiledCalls(self.guarded(uncompiled.on_call)))
        tracing = ProgramTracing(self._root, self._started, self._cost, tell, self.guarded)
        self.enter_context(tracing)
        self.enter_context(hooks.deferred_compiles(self.guarded(tracing.on_deferred)))
        self.enter_context(hooks.cudagraph_skips(tracing.on_cudagraph_skip))

        def on_call(function: Any, args: Any, kwargs: Any) -> Any:
            if self._capturer and self._capturer.on_compiled_call(function, args, kwargs):
                self._eager_hooks.close()
            return tracing.sample(function) if self._cost else None

        def on_aot_compile(function: Any, args: Any, kwargs: Any) -> None:
            if self._capturer and self._capturer.on_compiled_call(function, args, kwargs):
                self._eager_hooks.close()

        self.enter_context(hooks.aot_compiles(tracing.on_attempt, self.guarded(on_aot_compile)))
        if self._capturer:
            # Dynamo would trace a global hook, and warn of it.
            self.enter_context(hooks.compiled_modules(self._eager_hooks.close))
        if self._capturer or self._cost:
            self.enter_context(hooks.compiled_calls(self.guarded(on_call)))
