"""The row and request of `tune`."""

from dataclasses import dataclass, field

from crosspath.base.stats import Interval
from crosspath.records.artifacts import Artifacts, Traffic
from crosspath.records.case import ModelTransforms
from crosspath.records.measurements import CallChecks, RunResult
from crosspath.records.row import PassResult, Record
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests import OpenCase


@dataclass(kw_only=True)
class CandidateSummary(Record):
    snippet: str | None = None
    """The lines of Python that give this row."""
    cosine_similarity: float | None = None
    """The lowest against the reference, over the first float output's vectors."""
    top1_agreement: float | None = None
    """For logits, the share of vectors with the reference's top entry."""


@dataclass(kw_only=True)
class CandidateInfo(Record):
    base_path: str = ""
    """The path that was changed."""
    changes: list[str] = field(default_factory=list)
    """What was changed."""
    threads: int = 1
    """Its CPU threads."""
    is_default: bool = False
    """It is default `torch.compile`."""
    is_lossy: bool = False
    """It changes the precision, under `--allow-error`."""
    kept_in_float32: list[str] | None = None
    """Its precision plan. The empty name stands for the model's own code."""
    float32_share: float | None = None
    """The share of the weights that the plan leaves in float32."""
    buckets: dict[str, list[int]] = field(default_factory=dict)
    """For each dimension that it pads, the sizes."""


@dataclass(kw_only=True)
class Standing(Record):
    chosen: bool = False
    """It is the winner."""
    confirmed: bool = False
    """Its figures are from a fresh process, after the search."""
    search_ms: Interval | None = None
    """Its latency in the search."""
    speedup_over_default: Interval | None = None
    """How many times faster it is than default `torch.compile`."""
    fits: bool | None = None
    """With `--max-memory`, whether the model and a call are known to be within it."""
    timed_in: int | None = None
    """Rows with the same number were timed in the same rounds."""
    cost_s: float | None = None
    """From starting its worker to having verified it."""


@dataclass(kw_only=True)
class Placement(Record):
    component: str | None = None
    """In a program, the attribute path of the module that this is a candidate for."""
    share: float | None = None
    """That module's share of the program's time, loading apart."""
    taken_back: str | None = None
    """Why it was not kept in the program, though it won alone."""


@dataclass(kw_only=True)
class TuneResult(RunResult):
    """One candidate: a path, and the changes that were made to it."""

    candidate: CandidateInfo = field(default_factory=CandidateInfo)
    standing: Standing = field(default_factory=Standing)
    placement: Placement = field(default_factory=Placement)
    calls: CallChecks = field(default_factory=CallChecks)
    summary: CandidateSummary = field(default_factory=CandidateSummary)
    folder: str | None = None
    """Where the exported files are."""
    exported: list[str] = field(default_factory=list)
    """With `--to`, the names of its files."""

    @property
    def is_eager(self) -> bool:
        return super().is_eager and not self.candidate.changes

    @property
    def needed_bytes(self) -> int | None:
        """What `--max-memory` bounds."""
        peak = self.profile.peak_memory_bytes
        return None if peak is None else peak + (self.profile.model_bytes or 0)


class DescribeCandidate(Request[PassResult[CandidateSummary]], frozen=True):
    handler = "commands.tune.worker:describe"


@dataclass(frozen=True)
class PrecisionPlan:
    # Empty if the half type will do for all of the model.
    kept: tuple[str, ...]
    float32_share: float
    # False if the time ended before each module had been tried.
    is_smallest: bool


class PlanPrecision(Request[PrecisionPlan], frozen=True):
    """For a new worker of eager, whose case has the error to aim at as its tolerance."""

    handler = "commands.tune.worker.precision_plan:plan"
    artifacts: Artifacts
    transforms: ModelTransforms
    seconds: float


class StudyLayers(Request[tuple[tuple[tuple[str, ...], ...], bool]], frozen=True):
    """For a worker of eager: the traits `joinable` and `has_decode_attention`."""

    handler = "commands.tune.worker:study_layers"
    artifacts: Artifacts


class FindTraffic(Request[Traffic], frozen=True):
    """For a new worker of eager."""

    handler = "commands.tune.worker.traffic:find"
    artifacts: Artifacts


class WriteStartupLines(Request[str], frozen=True):
    handler = "commands.tune.worker:startup_lines"
    artifacts: Artifacts
    remedy: str


class ReadApply(Request[str], frozen=True):
    """The text of `apply.py`."""

    handler = "commands.tune.worker:apply_source"


class OpenUnforked(OpenCase, frozen=True):
    """A worker that starts as a user's program does, with nothing imported for it."""

    preload = ()


class Close(Request[None], frozen=True):
    """Lets the path save what it keeps for the next start."""

    handler = "commands.tune.worker:close"
