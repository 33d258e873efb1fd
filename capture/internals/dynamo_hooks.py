"""Every private part of Dynamo that crosspath hooks, turned into plain events.

`torch._dynamo.explain` and Dynamo's counters both miscount breaks, and its log drops repeats.
These hooks sit where each frame is compiled and where each break is reported.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Self

from torch._dynamo import convert_frame, exc
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from crosspath.base.records import BreakCost
from crosspath.capture.internals.patching import wrapped

_LIMIT = "Dynamo recompile limit exceeded"


@dataclass(frozen=True)
class Stop:
    """Tracing could not go on."""

    # Outermost first, from the function being compiled.
    stack: list[traceback.FrameSummary]
    # Dynamo's message. Its first line names the first cause, also for a break in a loop.
    text: str
    cost: BreakCost
    # The functions that were running in eager when this one was entered, outermost first.
    callers: list[traceback.FrameSummary]


@dataclass
class Attempt:
    """One try at compiling one Python frame."""

    code: CodeType
    made_graph: bool = False
    failed_guard: str | None = None
    hit_limit: bool = False
    stops: list[Stop] = field(default_factory=list)


class DynamoHooks(contextlib.ExitStack):
    """While open, lists each frame that Dynamo tries. Graphs are run through `run_graph`."""

    def __init__(self, run_graph: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.attempts: list[Attempt] = []
        self._open: list[Attempt] = []
        self._run_graph = run_graph

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as hooks:
            for owner, name, hook in (
                (convert_frame, "_compile", self._on_frame),
                (convert_frame, "get_and_maybe_log_recompilation_reasons", self._on_recompile),
                (InstructionTranslatorBase, "log_graph_break", self._on_break),
                (OutputGraph, "call_user_compiler", self._on_graph),
            ):
                hooks.enter_context(wrapped(owner, name, hook))
            self.push(hooks.pop_all())
        return self

    def _on_frame(self, original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        attempt = Attempt(code)
        # Ops such as `torch.cond` compile their own branches; those are not the model's frames.
        if not self._open:
            self.attempts.append(attempt)
        self._open.append(attempt)
        try:
            result = original(code, *args, **kwargs)
        except Exception as error:
            attempt.made_graph = False
            if getattr(error, "gb_type", None) == _LIMIT:
                attempt.hit_limit = True
            elif not getattr(error, "logged", False) and _is_break(error):
                attempt.stops.append(_stop(error, code, "nothing_compiled"))
            raise
        finally:
            self._open.pop()
        attempt.made_graph &= result.guarded_code is not None
        return result

    def _on_recompile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        if self._open:
            self._open[-1].failed_guard = reasons[0] if reasons else "Dynamo gave no reason"
        return reasons

    def _on_break(
        self, original: Any, tracer: Any, code_options: Any, reason: str, exc: Any
    ) -> Any:
        if self._open and not exc.logged:
            attempt = self._open[-1]
            attempt.stops.append(_stop(exc, attempt.code, _cost(reason)))
        return original(tracer, code_options, reason, exc)

    def _on_graph(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if self._open:
            self._open[-1].made_graph = True
        return functools.partial(self._run_graph, compiled) if self._run_graph else compiled


def _is_break(error: BaseException) -> bool:
    return isinstance(error, exc.Unsupported | exc.UserError)


def _cost(reason: str) -> BreakCost:
    opening = reason.partition("\n")[0]
    if "Skipping the function" in opening:
        return "nothing_compiled"
    return "rest_skipped" if "skipping the rest of the function" in opening else "resumed"


def _stop(error: Any, code: CodeType, cost: BreakCost) -> Stop:
    cause = error
    while _is_break(cause.__cause__):
        cause = cause.__cause__
    stack = getattr(cause, "real_stack", None) or getattr(error, "real_stack", None)
    start = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
    callers = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    return Stop(list(stack or [start]), str(cause), cost, callers[::-1])
