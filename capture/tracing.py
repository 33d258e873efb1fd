"""What Dynamo did to a model: graphs, breaks and recompiles."""

import contextlib
import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from crosspath.base.errors import first_line
from crosspath.base.frames import calling_site, is_model_code, owner_of, short_path
from crosspath.base.notices import Notice, notice
from crosspath.base.records import CHEAPEST_FIRST, GraphBreak, Uncompiled
from crosspath.capture.break_kinds import classify
from crosspath.capture.internals.dynamo_hooks import DynamoHooks, Stop
from crosspath.capture.launches import OpCounter
from crosspath.capture.sites import site_at


class Tally(NamedTuple):
    recompiles: int
    limit_hits: int
    graph_runs: int


class Tracing(contextlib.ExitStack):
    """Watches every `torch.compile` in the process while it is open.

    Files are named from `root`. Counting ops slows each call, so it is never on while timing.
    """

    def __init__(
        self, root: Path | None = None, count_runs: bool = False, count_ops: bool = False
    ) -> None:
        super().__init__()
        self._root = root
        self._ops = OpCounter(self._on_op) if count_ops else None
        self._outside = Counter[tuple[str, int] | None]()
        self._graph_runs = self._graphs_running = self._ops_in_graphs = 0
        self._hooks = DynamoHooks(self._run_graph if count_runs or count_ops else None)
        # The file that each shortened name stands for.
        self.files: dict[str, str] = {}

    def __enter__(self) -> Self:
        self.enter_context(self._hooks)
        if self._ops:
            self.enter_context(self._ops)
        return self

    @property
    def graphs(self) -> int:
        return sum(attempt.made_graph for attempt in self._hooks.attempts)

    @property
    def recompiles(self) -> list[str]:
        """The failed guard behind each graph that was compiled for a function a second time."""
        attempts = self._hooks.attempts
        return [_plain_guard(a.failed_guard) for a in attempts if a.made_graph and a.failed_guard]

    def tally(self) -> Tally:
        limit_hits = sum(attempt.hit_limit for attempt in self._hooks.attempts)
        return Tally(len(self.recompiles), limit_hits, self._graph_runs)

    def op_counts(self) -> tuple[int, int]:
        """Ops that ran outside any graph, and ops in all."""
        return self._outside.total(), self._outside.total() + self._ops_in_graphs

    def uncompiled(self) -> list[Uncompiled]:
        lines: dict[tuple[str, str], set[int]] = defaultdict(set)
        for file, line in filter(None, self._outside):
            site = site_at(file, line, "?")
            lines[short_path(file, self._root), site.function].add(site.statement_line)
        return [Uncompiled(*function, sorted(lines[function])) for function in sorted(lines)]

    def limited_functions(self) -> list[str]:
        """The functions that reached the recompile limit."""
        codes = [attempt.code for attempt in self._hooks.attempts if attempt.hit_limit]
        sites = (site_at(code.co_filename, code.co_firstlineno, code.co_name) for code in codes)
        return sorted({site.function for site in sites})

    def limit_notice(self) -> Notice | None:
        hit = next((attempt for attempt in self._hooks.attempts if attempt.hit_limit), None)
        if hit is None:
            return None
        compiles = sum(a.code is hit.code for a in self._hooks.attempts) - 1
        functions, guard = ", ".join(self.limited_functions()), _plain_guard(hit.failed_guard or "")
        return notice("recompile-limit", functions=functions, compiles=compiles, guard=guard)

    def breaks(self) -> list[GraphBreak]:
        """Each line once, with the worst that it cost."""
        stops = [stop for attempt in self._hooks.attempts for stop in attempt.stops]
        # What a break costs inside a library counts only if the model's own frame is unaffected.
        stops.sort(
            key=lambda stop: (_blamed_frame(stop) in stop.stack, CHEAPEST_FIRST.index(stop.cost))
        )
        worst = {
            (frame.filename, frame.lineno): stop
            for stop in stops
            for frame in [_blamed_frame(stop)]
        }
        return sorted(
            map(self._describe, worst.values()), key=lambda found: (found.file, found.line)
        )

    def why_nothing_compiled(self) -> str:
        breaks = self.breaks()
        if not breaks:
            return "Dynamo found no tensor op to compile, so this would only time eager"
        first = breaks[0]
        return (
            f"nothing was compiled, so this would only time eager: the graph break at "
            f"{first.file}:{first.line} ({first.kind}) made Dynamo skip {first.costs_function}"
        )

    def _describe(self, stop: Stop) -> GraphBreak:
        frame = _blamed_frame(stop)
        line = frame.lineno or 0
        top = next((f for f in stop.stack if is_model_code(f.filename)), frame)
        site = site_at(frame.filename, line, _unresumed(frame.name))
        kind, fix = classify(stop.text)
        if stop.cost != "resumed":
            fix += " Until then, move it out of any loop, try or with block, so tracing can resume."
        file = short_path(frame.filename, self._root)
        self.files[file] = frame.filename
        return GraphBreak(
            kind=kind,
            file=file,
            line=line,
            function=site.function,
            source=site.source,
            statement=site.statement,
            statement_line=site.statement_line,
            cost=stop.cost,
            message=first_line(stop.text),
            fix=fix,
            costs_function=site_at(top.filename, top.lineno or 0, _unresumed(top.name)).function,
        )

    def _run_graph(self, graph: Callable[..., Any], *inputs: Any) -> Any:
        self._graph_runs += 1
        self._graphs_running += 1
        try:
            return graph(*inputs)
        finally:
            self._graphs_running -= 1

    def _on_op(self) -> None:
        if self._graphs_running:
            self._ops_in_graphs += 1
        # Dynamo's guards run from a string, and some of them call ops.
        elif not (site := calling_site()) or site[0] != "<string>":
            self._outside[site] += 1


def _blamed_frame(stop: Stop) -> traceback.FrameSummary:
    """The innermost frame that is the model's own, up to where crosspath called the model."""
    for frame in reversed(stop.callers + stop.stack):
        if is_model_code(frame.filename):
            return frame
        if owner_of(frame.filename) == "crosspath":
            break
    return stop.stack[-1]


def _unresumed(function: str) -> str:
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", function)


def _plain_guard(guard: str) -> str:
    """Drops Dynamo's compile ID and its trailing remark."""
    return first_line(re.sub(r"^\d+/\d+(_\d+)?: ", "", guard)).partition(" #")[0].strip()
