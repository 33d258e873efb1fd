"""The row and requests of `generate`."""

from dataclasses import dataclass, field

from crosspath.records.artifacts import Artifacts
from crosspath.records.checks import CallResult
from crosspath.records.measurements import Compilation, Correctness, RunResult
from crosspath.records.row import PassResult, Record
from crosspath.runtime.protocol import Request


@dataclass(frozen=True)
class Divergence:
    """Where a text first differs from eager's. Prompts and tokens count from 1."""

    prompt: int
    token: int
    gap: float
    """How far apart the two tokens' logits are in the reference, over the largest logit."""
    near_tie: bool
    """That step's logits were right, and the gap is within the allowed error."""


@dataclass(kw_only=True)
class Generation(Record):
    text: str | None = None
    """What follows the first prompt."""
    texts: list[str] = field(default_factory=list)
    """What follows each prompt."""
    tokens: list[list[int]] = field(default_factory=list)
    """The new tokens of each prompt."""
    departure: Divergence | None = None
    """Where the text first differs from eager's."""
    decode_compiles: int | None = None
    """How often the decode step compiled."""


@dataclass(kw_only=True)
class PromptLength(CallResult):
    """The same with a prompt of a length that the path has not seen."""

    prompt_tokens: int
    stall_s: float | None = None
    """If it compiled, what its first text took beyond a later one."""
    first_token_ms: float | None = None
    total_ms: float | None = None
    tokens_per_s: float | None = None


@dataclass(kw_only=True)
class TokenLatency(Record):
    prompt_tokens: int | None = None
    """The length of the prompt."""
    first_token_ms: float | None = None
    """The time to the first token, from a prompt on the device: the prefill."""
    token_ms: float | None = None
    """The median time of each later token, when each is waited for."""
    token_p99_ms: float | None = None
    """Its 99th percentile."""
    token_growth: float | None = None
    """The last quarter's median time a token, over the first quarter's."""
    bytes_a_token: int | None = None
    """The size of the weights and the KV cache, each read once."""
    layer_cache_bytes: int | None = None
    """The size of one layer's KV cache."""


@dataclass(kw_only=True)
class GenerateResult(RunResult):
    """`latency_ms` is a whole text's, and the kernels are those of one decode step."""

    generation: Generation = field(default_factory=Generation)
    token_latency: TokenLatency = field(default_factory=TokenLatency)
    # As they were given. Empty for random tokens, and None in a run that was stored without them.
    prompts: list[str] | None = None
    bandwidth_share: float | None = None
    """`bytes_a_token` over a step's time, as a share of the measured bandwidth."""
    lengths: list[PromptLength] = field(default_factory=list)
    """With `--sweep seq=…`, the figures for each further length of prompt."""
    changes: list[str] = field(default_factory=list)
    """The knobs that its path was given, as in `inductor+joined`."""

    @property
    def is_eager(self) -> bool:
        return super().is_eager and not self.changes


class Generate(Request[PassResult[Correctness, Compilation, Generation]], frozen=True):
    handler = "commands.generate.worker:generate"
    artifacts: Artifacts


class TimeTokens(Request[PassResult[TokenLatency]], frozen=True):
    handler = "commands.generate.worker:time_tokens"


class TryLengths(Request[list[PromptLength]], frozen=True):
    """It compiles more, so it comes after the decode step's kernels have been listed."""

    handler = "commands.generate.worker:try_lengths"
