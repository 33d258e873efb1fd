"""The row and requests of `breaks`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from crosspath.records.breaks import GraphBreak, Recompile, Remedy, SettingTrial, Uncompiled
from crosspath.records.row import PassResult, Record, Result
from crosspath.runtime.protocol import Open, Request


@dataclass(kw_only=True)
class BreakTrace(Record):
    graphs: int | None = None
    """How many graphs Dynamo made. None if tracing did not finish."""
    breaks: list[GraphBreak] | None = None
    """The costliest first. None if tracing did not finish."""
    ops: int | None = None
    """How many ops one call runs."""
    ops_outside_graphs: int | None = None
    """How many of them ran outside any graph."""
    uncompiled_share: float | None = None
    """Their share."""
    uncompiled: list[Uncompiled] = field(default_factory=list)
    """Where they are."""
    at_recompile_limit: list[str] = field(default_factory=list)
    """The functions that reached Dynamo's recompile limit."""
    recompiles: list[Recompile] = field(default_factory=list)
    """Each recompile, with its cause and fix."""

    def as_trial(self, remedies: Sequence[Remedy] = ()) -> SettingTrial:
        return replace(
            SettingTrial.of(remedies),
            breaks_left=[f"{found.file}:{found.line}" for found in self.breaks or ()],
            graphs=self.graphs,
            ops=self.ops,
            ops_outside_graphs=self.ops_outside_graphs,
            uncompiled_share=self.uncompiled_share,
            recompiles=len(self.recompiles),
            at_recompile_limit=self.at_recompile_limit,
        )


@dataclass(kw_only=True)
class BreaksResult(Result):
    """A row of `breaks`."""

    trace: BreakTrace = field(default_factory=BreakTrace)
    settings_tried: list[SettingTrial] = field(default_factory=list)
    """The fixes that were tried, and what each left."""


class OpenTracer(Open, frozen=True):
    preload = ("crosspath.commands.breaks.worker",)


class FindBreaks(Request[PassResult[BreakTrace]], frozen=True):
    handler = "commands.breaks.worker:find_breaks"


class ListRemedies(Request[list[Remedy]], frozen=True):
    """For the breaks that the latest trace left."""

    handler = "commands.breaks.worker:list_remedies"


class TryRemedies(Request[SettingTrial], frozen=True):
    handler = "commands.breaks.worker:try_remedies"

    remedies: tuple[Remedy, ...]
