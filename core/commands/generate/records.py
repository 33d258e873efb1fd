"""The row and requests of `generate`."""

from dataclasses import dataclass, field

from crosspath.records.artifacts import Artifacts
from crosspath.records.checks import CallResult
from crosspath.records.measurements import RunResult, Verified
from crosspath.records.row import Record
from crosspath.runtime.protocol import Request


@dataclass(frozen=True)
class Divergence:
    """Where a text first differs from eager's. Prompts and tokens count from 1."""

    prompt: int
    token: int
    # How far apart the two tokens' logits are in the reference, over the largest logit.
    gap: float
    near_tie: bool


@dataclass(kw_only=True)
class Generation(Verified):
    # What follows the first prompt, and what follows each.
    text: str | None = None
    texts: list[str] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    departure: Divergence | None = None
    decode_compiles: int | None = None


@dataclass(kw_only=True)
class PromptLength(CallResult):
    """The same with a prompt of a length that the path has not seen."""

    prompt_tokens: int
    stall_s: float | None = None
    first_token_ms: float | None = None
    total_ms: float | None = None
    tokens_per_s: float | None = None


@dataclass(kw_only=True)
class TokenLatency(Record):
    prompt_tokens: int | None = None
    first_token_ms: float | None = None
    token_ms: float | None = None
    token_p99_ms: float | None = None
    # The last quarter's median time a token, over the first quarter's.
    token_growth: float | None = None
    # The weights and the cache, each read once.
    bytes_a_token: int | None = None
    layer_cache_bytes: int | None = None


@dataclass(kw_only=True)
class GenerateResult(TokenLatency, Generation, RunResult):
    """`latency_ms` is a whole text's, and the kernels are those of one decode step."""

    bandwidth_share: float | None = None
    lengths: list[PromptLength] = field(default_factory=list)


class Generate(Request[Generation], frozen=True):
    handler = "commands.generate.worker:generate"
    artifacts: Artifacts


class TimeTokens(Request[TokenLatency], frozen=True):
    handler = "commands.generate.worker:time_tokens"


class TryLengths(Request[list[PromptLength]], frozen=True):
    """It compiles more, so it comes after the decode step's kernels have been listed."""

    handler = "commands.generate.worker:try_lengths"
