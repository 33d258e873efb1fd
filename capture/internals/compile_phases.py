"""Where a compile's time goes, and what torch's caches said: the events that tlparse shows too."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Self

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import ChromiumEventLogger

from crosspath.base.frames import is_model_code
from crosspath.capture.internals.patching import all_wrapped

# By a part of an event's name. Any other event belongs to the phase that it lies in.
_PHASES = {
    "compile_file": "kernel_compiler",
    "async_compile": "kernel_compiler",
    "precompile_header": "kernel_compiler",
    "_precompiling": "kernel_compiler",
    "autotun": "autotuning",
    "benchmark": "autotuning",
    "torch_key": "cache",
    "triton_key": "cache",
    "inductor_load": "cache",
    "TritonBundler": "cache",
    "create_aot_dispatcher": "aot_autograd",
    "rematerialization": "aot_autograd",
    "_passes": "inductor",
    "inductor_compile": "inductor",
    "compiler_base": "inductor",
    "bw_compiler": "inductor",
    "backend_compile": "backend",
}
_LISTS_A_KEY = "_get_debug_lines_for_cache_key"
_CACHES = {"autograd_cache": "aot_autograd", "fx_graph_cache": "inductor"}


@dataclass(frozen=True)
class Lookup:
    cache: str
    # "hit", "miss" or "bypass".
    state: str
    bypass_reason: str | None
    key: str | None
    # A line for each part of the key: "[hash] name: text".
    components: list[str]


@dataclass
class Stall:
    """Each moment goes to the innermost phase, and in Dynamo to the innermost function."""

    # What is open now.
    phases: list[str]
    functions: list[CodeType | None] = field(default_factory=lambda: [None])
    since: float = field(default_factory=time.perf_counter)
    by_phase: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    by_function: dict[CodeType, float] = field(default_factory=lambda: defaultdict(float))
    lookups: list[Lookup] = field(default_factory=list)
    backend: str | None = None

    def charge(self) -> None:
        spent, self.since = -self.since, time.perf_counter()
        spent += self.since
        self.by_phase[self.phases[-1]] += spent
        if self.phases[-1] == "dynamo" and (code := self.functions[-1]):
            self.by_function[code] += spent

    def enter(self, phase: str | None) -> None:
        self.charge()
        self.phases.append(phase or self.phases[-1])

    def leave(self) -> None:
        self.charge()
        if self.phases[1:]:  # an event can have begun before the stall
            self.phases.pop()


class CompilePhases(contextlib.ExitStack):
    """It sees only the thread that is stalled, since the others work meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._stalls: dict[int, Stall] = {}
        self._follows_caches = False

    def __enter__(self) -> Self:
        self.enter_context(
            all_wrapped(
                (ChromiumEventLogger, "log_event_start", self._on_start),
                (ChromiumEventLogger, "log_event_end", self._on_end),
                (ChromiumEventLogger, "log_instant_event", self._on_instant),
                # These two add no frame to Dynamo's recursion.
                (OutputGraph, "push_tx", self._on_function),
                (OutputGraph, "pop_tx", self._on_return),
            )
        )
        return self

    def begin(self, phase: str) -> None:
        self._stalls[threading.get_ident()] = Stall([phase])

    def end(self) -> Stall | None:
        if stall := self._stalls.pop(threading.get_ident(), None):
            stall.charge()
        return stall

    @property
    def _stall(self) -> Stall:
        return self._stalls.get(threading.get_ident()) or Stall([""])

    def _on_start(self, original: Any, logger: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        stall, phase = self._stall, next((p for part, p in _PHASES.items() if part in name), None)
        if phase == "backend" and stall.backend == "inductor":
            stall.enter("inductor")
            self._follow_caches()
        else:
            stall.enter(phase)
        return original(logger, name, *args, **kwargs)

    def _on_end(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._stall.leave()
        return original(*args, **kwargs)

    def _on_instant(
        self,
        original: Any,
        logger: Any,
        name: str,
        at: int,
        about: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        cache, _, state = name.rpartition("_")
        if cache in _CACHES:
            facts = about or {}
            why = "it is turned off" if state == "disabled" else facts.get("cache_bypass_reason")
            state = "bypass" if state == "disabled" else state
            lookup = Lookup(
                _CACHES[cache], state, why, facts.get("key"), facts.get("components") or []
            )
            self._stall.lookups.append(lookup)
        return original(logger, name, at, about, *args, **kwargs)

    def _on_function(self, original: Any, graph: Any, tracer: Any) -> Any:
        stall, code = self._stall, tracer.f_code
        stall.charge()
        stall.functions.append(code if is_model_code(code.co_filename) else stall.functions[-1])
        stall.backend = stall.backend or _name_of(graph.compiler_fn)
        return original(graph, tracer)

    def _on_return(self, original: Any, graph: Any) -> Any:
        stall = self._stall
        stall.charge()
        if stall.functions[1:]:
            stall.functions.pop()
        return original(graph)

    def _follow_caches(self) -> None:
        """Not sooner, since a program with another backend need never import these."""
        if self._follows_caches:
            return
        self._follows_caches = True
        from torch._functorch._aot_autograd import autograd_cache
        from torch._inductor.codecache import FxGraphCache

        def in_cache(original: Any, *args: Any, **kwargs: Any) -> Any:
            with self._phase("cache"):
                return original(*args, **kwargs)

        hooks: list[Any] = [
            (FxGraphCache, name, in_cache) for name in ("prepare_key", "load_with_key")
        ]
        hooks.append((autograd_cache.AOTAutogradCache, "try_load", in_cache))
        if hasattr(autograd_cache, _LISTS_A_KEY):  # older releases always list it
            hooks.append((autograd_cache, _LISTS_A_KEY, _listing_the_key))
        self.enter_context(all_wrapped(*hooks))

    @contextlib.contextmanager
    def _phase(self, phase: str) -> Iterator[None]:
        self._stall.enter(phase)
        try:
            yield
        finally:
            self._stall.leave()


def _listing_the_key(original: Any, pickler: Any, details: Any, *args: Any) -> Any:
    """Torch lists it only for a log. Raising here would make the graph bypass the cache."""
    if not (lines := original(pickler, details, *args)):
        with contextlib.suppress(Exception):
            lines = pickler.debug_lines(details)
    return lines


def _name_of(backend: Any) -> str | None:
    inner = getattr(backend, "_torchdynamo_orig_backend", backend)
    names = (getattr(inner, name, None) for name in ("compiler_name", "__name__"))
    return next((name for name in names if isinstance(name, str)), None)
