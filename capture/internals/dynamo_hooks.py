"""Every private part of Dynamo that crosspath hooks, turned into plain events.

`torch._dynamo.explain` and Dynamo's counters both miscount breaks, and its log drops repeats.
These hooks sit where each frame is compiled and where each break is reported.
"""

import contextlib
import functools
import inspect
import itertools
import json
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, MethodType
from typing import Any, Self

from torch import nn
from torch._dynamo import convert_frame, exc
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import counters

from crosspath.base.errors import first_line
from crosspath.base.frames import is_model_code
from crosspath.capture.internals.patching import wrapped
from crosspath.records.breaks import BreakCost

_LIMIT = "Dynamo recompile limit exceeded"
_CALLS = itertools.count()
# A file's full name, and a line.
Place = tuple[str, int]
# Weak, so that watching keeps no model alive.
ModuleRef = Callable[[], nn.Module | None]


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
    # Every line that this attempt began to trace.
    traced: set[Place] = field(default_factory=set)
    # A comprehension, compiled apart from its function, could not read what it loops over.
    at_own_iterator: bool = False

    @property
    def label(self) -> str:
        """Its type in torch's registry of breaks."""
        return self.text.partition("\n")[0].strip()


@dataclass
class Attempt:
    """One try at compiling one Python frame."""

    code: CodeType
    compile_id: str = ""
    made_graph: bool = False
    # One for each earlier compile of this code, led by that compile's ID.
    failed_guards: list[str] = field(default_factory=list)
    hit_limit: bool = False
    stops: list[Stop] = field(default_factory=list)
    # For a recompile: the functions that called it, outermost first.
    callers: list[traceback.FrameSummary] = field(default_factory=list)
    # For a recompile: a number for the call of the model, the module that was called, and
    # whether this function lies inside the one that was given to torch.compile.
    call: int = -1
    outermost: ModuleRef = lambda: None
    is_inner: bool = False
    # The module that the function runs for.
    module: ModuleRef = lambda: None
    # What it raised, unless that was a break that Dynamo got over.
    error: str | None = None
    # By `time.time`, so that processes can share a timeline.
    started: float = field(default_factory=time.time)
    seconds: float | None = None
    cache_hits: int = 0
    cache_misses: int = 0

    @property
    def failed_guard(self) -> str | None:
        return next(iter(self.failed_guards), None)

    @contextlib.contextmanager
    def timed(self, listener: Callable[["Attempt"], None]) -> Iterator[None]:
        """Tells `listener` as it starts and as it ends."""
        listener(self)
        (hits, misses), start = cache_counts(), time.perf_counter()
        try:
            yield
        finally:
            self.seconds = time.perf_counter() - start
            self.cache_hits = cache_counts()[0] - hits
            self.cache_misses = cache_counts()[1] - misses
            listener(self)


class DynamoHooks(contextlib.ExitStack):
    """While open, tells `listener` of each frame that Dynamo tries, as it starts and as it ends.

    Graphs are run through `run_graph`.
    """

    def __init__(
        self,
        listener: Callable[[Attempt], None] = lambda _: None,
        run_graph: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self._open: list[Attempt] = []
        self._traced: set[Place] = set()
        self._listener, self._run_graph = listener, run_graph

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as hooks:
            for owner, name, hook in (
                (convert_frame, "_compile", self._on_frame),
                (convert_frame, "get_and_maybe_log_recompilation_reasons", self._on_recompile),
                (InstructionTranslatorBase, "log_graph_break", self._on_break),
                (InstructionTranslatorBase, "starts_line", self._on_line),
                (OutputGraph, "call_user_compiler", self._on_graph),
            ):
                hooks.enter_context(wrapped(owner, name, hook))
            self.push(hooks.pop_all())
        return self

    def _on_frame(self, original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        attempt = Attempt(code, str(kwargs.get("compile_id", "")))
        attempt.module = _module_of(code, args[1])
        if not self._open:
            self._traced = set()
        # Ops such as `torch.cond` compile their own branches; those are not the model's frames.
        with attempt.timed((lambda _: None) if self._open else self._listener):
            self._open.append(attempt)
            try:
                result = original(code, *args, **kwargs)
                attempt.made_graph &= result.guarded_code is not None
                return result
            except Exception as error:
                attempt.made_graph = False
                if _LIMIT in (getattr(e, "gb_type", None) for e in (error, error.__cause__)):
                    attempt.hit_limit = True
                elif not _is_break(error):
                    attempt.error = f"{type(error).__name__}: {first_line(error)}"
                else:
                    given = inspect.signature(original).bind(code, *args, **kwargs).arguments
                    if given["one_graph"]:
                        attempt.error = "an error at a break, under fullgraph=True"
                    if not getattr(error, "logged", False):
                        attempt.stops.append(self._stop(error, "nothing_compiled"))
                raise
            finally:
                self._open.pop()

    def _on_recompile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        if self._open:
            self._open[-1].failed_guards = list(reasons) or ["Dynamo gave no reason"]
            self._open[-1].callers = _callers()
            _note_call(self._open[-1])
        return reasons

    def _on_line(self, original: Any, tracer: Any, line: int) -> Any:
        self._traced.add((tracer.f_code.co_filename, line))
        return original(tracer, line)

    def _on_break(
        self, original: Any, tracer: Any, code_options: Any, reason: str, exc: Any
    ) -> Any:
        if self._open and not exc.logged:
            is_looping = tracer.current_instruction.opname in ("GET_ITER", "FOR_ITER")
            self._open[-1].stops.append(self._stop(exc, _cost(reason), is_looping))
        return original(tracer, code_options, reason, exc)

    def _on_graph(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if self._open:
            self._open[-1].made_graph = True
        return functools.partial(self._run_graph, compiled) if self._run_graph else compiled

    def _stop(self, error: Any, cost: BreakCost, is_looping: bool = False) -> Stop:
        cause, code = error, self._open[-1].code
        while _is_break(cause.__cause__):
            cause = cause.__cause__
        stack = getattr(cause, "real_stack", None) or getattr(error, "real_stack", None)
        start = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
        stack = list(stack or [start])
        at_own_iterator = is_looping and len(stack) == 1 and code.co_varnames[:1] == (".0",)
        return Stop(stack, str(cause), cost, _callers(), self._traced, at_own_iterator)


def _is_break(error: BaseException) -> bool:
    return isinstance(error, exc.Unsupported | exc.UserError)


def _cost(reason: str) -> BreakCost:
    opening = reason.partition("\n")[0]
    if "Skipping the function" in opening:
        return "nothing_compiled"
    return "rest_skipped" if "skipping the rest of the function" in opening else "resumed"


def _module_of(code: CodeType, variables: Mapping[str, Any]) -> ModuleRef:
    """The first argument, or what torch's own wrapper of a layer closes over."""
    first = variables.get(code.co_varnames[0]) if code.co_varnames else None
    for value in (first[0] if type(first) is tuple and first else first, variables.get("fn")):
        owner: Any = value.__self__ if type(value) is MethodType else value
        if issubclass(type(owner), nn.Module):
            return weakref.ref(owner)
    return lambda: None


def _note_call(attempt: Attempt) -> None:
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    entries = [f for f in frames if f.f_code.co_name in ("compile_wrapper", "_call_impl")]
    if not entries:
        return
    # A frame has no identity that outlives it, so it carries its own number.
    attempt.call = entries[-1].f_locals.setdefault("<crosspath call>", next(_CALLS))
    modules = (frame.f_locals.get("self") for frame in reversed(entries))
    if (
        module := next((each for each in modules if isinstance(each, nn.Module)), None)
    ) is not None:
        attempt.outermost = weakref.ref(module)
    inside = itertools.takewhile(lambda frame: frame.f_code.co_name != "compile_wrapper", frames)
    attempt.is_inner = any(is_model_code(frame.f_code.co_filename) for frame in inside)


def _callers() -> list[traceback.FrameSummary]:
    return traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)[::-1]


def cache_counts() -> tuple[int, int]:
    """Graphs that Inductor found in its cache, and graphs that it had to compile."""
    counts: Any = counters.get("inductor", {})
    misses = counts.get("fxgraph_cache_miss", 0) + counts.get("fxgraph_cache_bypass", 0)
    return counts.get("fxgraph_cache_hit", 0), misses


@functools.cache
def registry() -> dict[str, tuple[str, str]]:
    """Torch's own list of break types: for each label, its ID and its hints."""
    file = Path(exc.__file__).with_name("graph_break_registry.json")
    entries = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    return {
        version["Gb_type"]: (name, " ".join(version.get("Hints", ())))
        for name, versions in entries.items()
        for version in versions
    }
