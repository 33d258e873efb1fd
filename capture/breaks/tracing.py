"""What Dynamo did to a model: graphs, breaks and recompiles."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import FrameSummary
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from crosspath.base.errors import first_line
from crosspath.base.frames import is_model_code, library_of, owner_of, short_path
from crosspath.base.notices import Notice, notice
from crosspath.capture.breaks.conditions import conditions_of
from crosspath.capture.breaks.echoes import Echoes, Lineage, unresumed
from crosspath.capture.breaks.kinds import UNTIL_THEN, classify, fix_from_outside
from crosspath.capture.breaks.recompiles import explain, shared_by, wording_for
from crosspath.capture.internals.dynamo_hooks import Attempt, DynamoHooks, Place, Stop, registry
from crosspath.capture.sites import site_at
from crosspath.records.breaks import (
    CHEAPEST_FIRST,
    Cause,
    GraphBreak,
    Location,
    Recompile,
    Uncompiled,
)

if TYPE_CHECKING:
    from crosspath.capture.breaks.costs import OpMeter


class Tally(NamedTuple):
    recompiles: int
    limit_hits: int
    graph_runs: int


class Tracing(contextlib.ExitStack):
    """Watches every `torch.compile` in the process while it is open.

    Files are named from `root`. Counting ops slows each call, so it is never on while timing.
    """

    meter: "OpMeter"

    def __init__(
        self, root: Path | None = None, count_runs: bool = False, count_ops: bool = False
    ) -> None:
        super().__init__()
        self._root, self._counts_ops, self._graph_runs = root, count_ops, 0
        self._hooks = DynamoHooks(
            self.on_attempt, self._run_graph if count_runs or count_ops else None
        )
        self.attempts: list[Attempt] = []
        # At each place, the worst stop of each kind.
        self._stops: dict[Place, dict[str, Stop]] = defaultdict(dict)
        # The break that each of those only follows from, if it always did.
        self._follows: dict[tuple[Place, str], Place | None] = {}
        self._echoes, self._again = Echoes(), list[tuple[Attempt, Lineage]]()
        # The file that each shortened name stands for.
        self.files: dict[str, str] = {}
        if count_ops:
            from crosspath.capture.breaks.costs import OpMeter

            self.meter = OpMeter()

    def __enter__(self) -> Self:
        self.enter_context(self._hooks)
        if self._counts_ops:
            self.enter_context(self.meter)
        return self

    def on_attempt(self, attempt: Attempt) -> None:
        if attempt.seconds is not None:
            self.attempts.append(attempt)
            self.learn(attempt)

    def learn(self, attempt: Attempt) -> list[Place]:
        """Takes in the attempt's breaks and recompile, and returns where the breaks are."""
        if lineage := self._echoes.lineage_of(attempt):
            self._again.append((attempt, lineage))
        places = []
        for stop in attempt.stops:
            frame = _blamed_frame(stop)
            place, kind = (frame.filename, frame.lineno or 0), classify(stop).name
            kinds = self._stops[place]
            kinds[kind] = max(stop, kinds.get(kind, stop), key=_severity)
            cause = self._echoes.cause_of(place, stop, attempt)
            self._follows[place, kind] = cause and self._follows.get((place, kind), cause)
            places.append(place)
            if self._counts_ops:
                self.meter.blame(place, stop, attempt.code)
        return list(dict.fromkeys(places))

    @property
    def graphs(self) -> int:
        return sum(attempt.made_graph for attempt in self.attempts)

    @property
    def recompiles(self) -> list[str]:
        """The failed guard behind each graph that was compiled for a function a second time."""
        return [lineage.guard for attempt, lineage in self._again if attempt.made_graph]

    def explained_recompiles(self) -> list[Recompile]:
        """All that torch's log has: also those that made no graph, or that hit the limit."""
        return [self._recompile(*again) for again in self._again]

    def latest_recompile(self) -> Recompile:
        return self._recompile(*self._again[-1])

    def _recompile(self, attempt: Attempt, lineage: Lineage) -> Recompile:
        reason = explain(lineage.guard, wording_for(attempt.callers))
        is_own = _is_users(attempt.code.co_filename)
        return Recompile(
            *self.whereabouts(attempt.code),
            attempt.compile_id,
            lineage.guard,
            *(shared_by(lineage.modules, reason) if lineage.modules else reason),
            stall_s=attempt.seconds or 0.0,
            hit_limit=attempt.hit_limit,
            called_from=None if is_own else self._users_line(attempt.callers),
            modules=tuple(lineage.modules),
            caused_by=self._location(lineage.after_break),
            follows=lineage.follows,
        )

    def _location(self, place: Place | None) -> Location | None:
        return Location(short_path(place[0], self._root), place[1]) if place else None

    def whereabouts(self, code: CodeType) -> tuple[str, int, str]:
        site = site_at(code.co_filename, code.co_firstlineno, unresumed(code.co_name))
        return short_path(code.co_filename, self._root), code.co_firstlineno, site.function

    def tally(self) -> Tally:
        limit_hits = sum(attempt.hit_limit for attempt in self.attempts)
        return Tally(len(self.recompiles), limit_hits, self._graph_runs)

    def op_counts(self) -> tuple[int, int]:
        """Ops that ran outside any graph, and ops in all."""
        outside = self.meter.outside.total()
        return outside, outside + self.meter.in_graphs

    def uncompiled(self) -> list[Uncompiled]:
        lines: dict[tuple[str, str], set[int]] = defaultdict(set)
        for file, line in filter(None, self.meter.outside):
            site = site_at(file, line, "?")
            lines[short_path(file, self._root), site.function].add(site.statement_line)
        return [Uncompiled(*function, sorted(lines[function])) for function in sorted(lines)]

    def limited_functions(self) -> list[str]:
        """The functions that reached the recompile limit."""
        return sorted({self.whereabouts(a.code)[2] for a in self.attempts if a.hit_limit})

    def limit_notice(self) -> Notice | None:
        hits = [(attempt, lineage.guard) for attempt, lineage in self._again if attempt.hit_limit]
        if not hits:
            return None
        hit, guard = hits[0]
        compiles = sum(a.code is hit.code for a in self.attempts) - 1
        functions = ", ".join(self.limited_functions())
        return notice("recompile-limit", functions=functions, compiles=compiles, guard=guard)

    def breaks(self) -> list[GraphBreak]:
        """Each line once, with the worst that it cost."""
        return sorted(map(self.break_at, self._stops), key=lambda found: (found.file, found.line))

    def why_nothing_compiled(self) -> str:
        breaks = self.breaks()
        if not breaks:
            return "Dynamo found no tensor op to compile, so this would only time eager"
        first = min(breaks, key=lambda found: found.caused_by is not None)
        where = f"at {first.file}:{first.line} ({first.kind})"
        skipped = first.costs_function
        if not is_model_code(self.files[first.file]):  # the whole model is a module of torch's
            where, skipped = f"({first.kind})", "the whole model"
        return (
            f"nothing was compiled, so this would only time eager: the graph break {where} "
            f"made Dynamo skip {skipped}; `crosspath breaks` gives a fix"
        )

    def origins(self) -> set[Place]:
        """The innermost line of each break, which may be torch's own."""
        last = (stop.stack[-1] for kinds in self._stops.values() for stop in kinds.values())
        return {(frame.filename, frame.lineno or 0) for frame in last}

    def break_at(self, place: Place) -> GraphBreak:
        kinds = self._stops[place]
        follows = [self._follows[place, kind] for kind in kinds]
        own = [stop for stop, cause in zip(kinds.values(), follows, strict=True) if not cause]
        stops = own or list(kinds.values())
        # The first cause is the one to fix; Dynamo may stumble over others as it gives up.
        stop, worst = stops[0], max(kinds.values(), key=_severity)
        frame = _blamed_frame(stop)
        top = next((f for f in worst.stack if is_model_code(f.filename)), frame)
        site = site_at(*place, unresumed(frame.name))
        first, *others = map(self._cause, stops)
        file, library = short_path(place[0], self._root), _library(stop)
        self.files[file] = place[0]
        is_stuck = worst.cost != "resumed" and not library
        return GraphBreak(
            kind=first.kind,
            file=file,
            line=place[1],
            function=site.function,
            source=site.source,
            statement=site.statement,
            statement_line=site.statement_line,
            cost=worst.cost,
            message=first.message,
            fix=first.fix + UNTIL_THEN if is_stuck else first.fix,
            costs_function=site_at(top.filename, top.lineno or 0, unresumed(top.name)).function,
            origin=first.origin,
            torch_id=registry().get(stop.label, (None,))[0],
            library=library,
            called_from=None
            if _is_users(place[0])
            else self._users_line(stop.callers + stop.stack),
            setting=first.setting,
            also=tuple(others),
            caused_by=None if own else self._location(follows[0]),
            conditions=conditions_of(stop.callers + stop.stack) if library and own else (),
        )

    def _cause(self, stop: Stop) -> Cause:
        kind, library, last = classify(stop), _library(stop), stop.stack[-1]
        fix = fix_from_outside(kind, library) if library else kind.fix
        origin = f"{short_path(last.filename, self._root)}:{last.lineno}"
        return Cause(kind.name, first_line(stop.text), fix, origin, kind.setting)

    def _users_line(self, frames: Sequence[FrameSummary]) -> str | None:
        frame = _innermost(frames, _is_users)
        return frame and f"{short_path(frame.filename, self._root)}:{frame.lineno}"

    def _run_graph(self, graph: Callable[..., Any], *inputs: Any) -> Any:
        self._graph_runs += 1
        return self.meter.run_graph(graph, inputs) if self._counts_ops else graph(*inputs)


def _severity(stop: Stop) -> tuple[bool, int]:
    # What a break costs inside a library counts only if the model's own frame is unaffected.
    return _blamed_frame(stop) in stop.stack, CHEAPEST_FIRST.index(stop.cost)


def _library(stop: Stop) -> str | None:
    """The package that would have to be edited."""
    kind = classify(stop).name
    if kind == "optimiser":
        return "torch"
    # A call such as F.one_hot or tensor.backward() is the user's own to change.
    is_torchs = "/torch/nn/modules/" in stop.stack[-1].filename and kind not in (
        "recurrent-module",
        "module-construction",
    )
    return library_of(_blamed_frame(stop).filename) or ("torch" if is_torchs else None)


def _is_users(file: str) -> bool:
    return is_model_code(file) and not library_of(file)


def _innermost(frames: Sequence[FrameSummary], fits: Callable[[str], bool]) -> FrameSummary | None:
    """Up to where crosspath called the model."""
    for frame in reversed(frames):
        if fits(frame.filename):
            return frame
        if owner_of(frame.filename) == "crosspath":
            break
    return None


def _blamed_frame(stop: Stop) -> FrameSummary:
    return _innermost(stop.callers + stop.stack, is_model_code) or stop.stack[-1]
