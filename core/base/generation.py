"""The records of `generate`. docs/generate.md describes every key."""

from dataclasses import dataclass, field

from crosspath.base.records import CallResult, Record, RunResult, Verified


@dataclass(frozen=True)
class Departure:
    """Where a text first differs from eager's. Prompts and tokens count from 1."""

    prompt: int
    token: int
    # How far apart the two tokens' logits are in the reference, over the largest logit.
    gap: float
    near_tie: bool


@dataclass(kw_only=True)
class Written(Verified):
    # What follows the first prompt, and what follows each.
    text: str | None = None
    texts: list[str] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    departure: Departure | None = None
    decode_compiles: int | None = None


@dataclass(kw_only=True)
class AtLength(CallResult):
    """The same with a prompt of a length that the path has not seen."""

    prompt_tokens: int
    stall_s: float | None = None
    first_token_ms: float | None = None
    total_ms: float | None = None
    tokens_per_s: float | None = None


@dataclass(kw_only=True)
class Paced(Record):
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
class GenerateResult(Paced, Written, RunResult):
    """`latency_ms` is a whole text's, and the kernels are those of one decode step."""

    bandwidth_share: float | None = None
    lengths: list[AtLength] = field(default_factory=list)
