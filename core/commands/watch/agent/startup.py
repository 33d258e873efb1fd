"""Adds to each stall where its time went, and what the caches said."""

from collections.abc import Callable
from dataclasses import replace
from types import CodeType

from crosspath.capture.internals.compile_phases import CompilePhases
from crosspath.commands.watch.agent.cache_keys import CacheKeys
from crosspath.commands.watch.records import CompileEvent, TracedFunction

_FIRST_PHASE = {"frame": "dynamo", "backward": "aot_autograd", "cuda-graph": "cuda_graph"}
_MOST_FUNCTIONS = 5
_WORST_FIRST = ("bypass", "miss", "hit")


class Startup(CompilePhases):
    def __init__(self, keys: str | None) -> None:
        super().__init__()
        self._keys = CacheKeys(keys)

    def explained(
        self,
        event: CompileEvent,
        whereabouts: Callable[[CodeType], tuple[str, int, str]],
        rank: int | None,
    ) -> CompileEvent:
        """Given each stall as it starts, and again as it ends."""
        if event.seconds is None:
            self.begin(_FIRST_PHASE.get(event.phase, event.phase))
            return event
        if (stall := self.end()) is None:
            return event
        graph = (rank, event.phase, event.function)
        caches = tuple(self._keys.explain(lookup, *graph) for lookup in stall.lookups)
        worst = min(caches, key=lambda each: _WORST_FIRST.index(each.state), default=None)
        slowest = sorted(stall.by_function.items(), key=lambda item: -item[1])[:_MOST_FUNCTIONS]
        return replace(
            event,
            cache=worst.state if worst else None,
            cache_reason=worst.reason if worst else None,
            caches=caches,
            phases=dict(stall.by_phase),
            traced=tuple(TracedFunction(*whereabouts(code), seconds) for code, seconds in slowest),
            backend=stall.backend if event.made_graph else None,
        )
