"""Turns a watched program's compiles into events. Nothing here runs in a steady step."""

import contextlib
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch

from crosspath.capture.breaks.recompiles import without_strings
from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.internals.dynamo_hooks import Attempt, Place, cache_counts
from crosspath.commands.watch.agent.rank import own_rank
from crosspath.commands.watch.records import CompileEvent, Event, Skipped
from crosspath.records.breaks import Cost, GraphBreak, with_cost

SAMPLED_CALLS, MOST_TRIES = 5, 20
_MOST_FUNCTIONS_SAMPLED, _MOST_CUDAGRAPH_REASONS = 1000, 100


class ProgramTracing(Tracing):
    def __init__(
        self,
        root: Path,
        started: float,
        cost: bool,
        tell: Callable[[Event], None],
        guarded: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        self._started, self._tell, self._report = started, tell, guarded(self._tell_of)
        super().__init__(root, count_ops=cost)
        self._told: dict[Place, GraphBreak] = {}
        os.register_at_fork(after_in_child=self._told.clear)  # a child has a log of its own
        self._function_of: dict[str, str] = {}
        self._deferred = (0.0, 0, 0)
        self._cudagraph_skips: set[str] = set()
        self._compiles, self._sampling = 0, threading.Lock()
        self._tries, self._clean = Counter[int](), Counter[int]()
        self._costs: dict[Place, dict[int, list[Cost]]] = defaultdict(lambda: defaultdict(list))

    def __enter__(self) -> Self:
        self.enter_context(self._hooks)  # the meter is on for sampled calls alone
        return self

    def on_attempt(self, attempt: Attempt) -> None:
        self._compiles += 1
        self._report(attempt)

    def on_deferred(self, phase: str, compile_id: str, ended: bool) -> None:
        self._compiles += 1
        if not ended:
            self._deferred = (time.time(), *cache_counts())
        (start, hits, misses), (hits_now, misses_now) = self._deferred, cache_counts()
        stall = CompileEvent(
            phase,
            compile_id,
            self._function_of.get(compile_id, ""),
            start - self._started,
            time.time() - start if ended else None,
            cache_hits=hits_now - hits,
            cache_misses=misses_now - misses,
        )
        self._tell(Event(compile=stall))

    def on_cudagraph_skip(self, reason: str) -> None:
        told = self._cudagraph_skips
        if reason not in told and len(told) < _MOST_CUDAGRAPH_REASONS:
            told.add(reason)
            self._tell(Event(cudagraph_skip=reason))

    def sample(self, function: Any) -> contextlib.AbstractContextManager[None] | None:
        """For a few early calls of each compiled function, though not its first."""
        key, tries = id(getattr(function, "__code__", function)), self._tries
        is_done = tries[key] > MOST_TRIES or self._clean[key] >= SAMPLED_CALLS
        if is_done or self._sampling.locked() or len(tries) > _MOST_FUNCTIONS_SAMPLED:
            return None
        tries[key] += 1
        return self._sampled(key) if tries[key] > 1 and self._told else None

    @contextlib.contextmanager
    def _sampled(self, key: int) -> Iterator[None]:
        compiles = self._compiles
        with self._sampling, self.meter:
            yield
        costs = self.meter.take_costs()
        if self._compiles == compiles:
            self._clean[key] += 1
            for place, cost in costs.items():
                self._costs[place][key].append(cost)
                self._tell_break(place)

    def _tell_of(self, attempt: Attempt) -> None:
        file, line, function = self.whereabouts(attempt.code)
        stall = CompileEvent(
            "frame",
            attempt.compile_id,
            function,
            attempt.started - self._started,
            attempt.seconds,
            attempt.made_graph,
            attempt.failed_guard is not None,
            attempt.cache_hits,
            attempt.cache_misses,
        )
        device = "cuda" if torch.cuda.is_initialized() else None
        self._tell(Event(compile=stall, device=device, rank=own_rank()))
        self._function_of[attempt.compile_id] = function
        if attempt.seconds is None:
            return
        places = self.learn(attempt)
        if attempt.failed_guard:
            self._tell(Event(recompile=self.latest_recompile()))
        for place in places:
            self._tell_break(place)
        if attempt.error:
            # Dynamo quotes the arguments of the call that failed.
            error, opening, arguments = attempt.error.partition("(*(")
            reason = f"compiling it raised {error}{opening}{without_strings(arguments)}"
            self._tell(Event(skipped=Skipped(file, line, function, reason)))
        elif any(stop.cost == "nothing_compiled" for stop in attempt.stops):
            cause = self._told[places[0]].caused_by or self._told[places[0]]
            reason = f"tracing could not resume after the break at {cause.file}:{cause.line}"
            self._tell(Event(skipped=Skipped(file, line, function, reason)))

    def _tell_break(self, place: Place) -> None:
        # Of the compiled functions that reach it, the one in which it costs most.
        by_function = self._costs[place].values()
        samples = max(by_function, key=lambda costs: sorted(costs)[len(costs) // 2], default=[])
        found = with_cost(self.break_at(place), samples)
        if self._told.get(place) != found:
            self._told[place] = found
            self._tell(Event(graph_break=found))
