"""What building a model leaves for the other workers: its description, snapshot and references."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crosspath.base.notices import Notice
from crosspath.records.case import Buckets, ModelSpec, Sharding


@dataclass
class ModelInfo:
    spec: ModelSpec
    # Those of the `--set` values that this model takes, with secrets redacted.
    params: dict[str, Any]
    dtype: str
    mode: str
    notices: list[Notice] = field(default_factory=list)
    fingerprint: str | None = None
    input_shapes: list[list[int]] | None = None
    weight_bytes: int | None = None
    # How many tokens one call processes, where that applies. For `shapes`, the first call.
    tokens: int | None = None
    # For `shapes`: a name for each call, and the axes of each input that change over them.
    step_labels: list[str] = field(default_factory=list)
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    # With --ranks.
    sharding: Sharding | None = None
    # A hash of each of the user's files that went into it.
    sources: dict[str, str | None] = field(default_factory=dict)
    # The installed packages that it imported, and the native libraries that it loaded besides.
    packages: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)


@dataclass
class Traffic:
    """The calls that a model gets, where they differ in shape."""

    # The calls that are timed, from the smallest, with the share of all that each stands for.
    mix: dict[int, float] = field(default_factory=dict)
    calls: int = 0
    shapes: int = 0
    # For each number of buckets, the padding that leaves the results as they are.
    buckets: dict[int, tuple[Buckets, ...]] = field(default_factory=dict)
    # Why a dimension is not padded.
    unpadded: list[str] = field(default_factory=list)


@dataclass
class ModelTraits:
    """What the builder sees in a model."""

    # One for each call, or none.
    labels: list[str] = field(default_factory=list)
    # For each, how many of the real calls it stands for.
    counts: list[int] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    # The calls are ours, made by resizing the example.
    is_inferred: bool = False
    has_convolutions: bool = False
    has_linear_layers: bool = False
    has_blocks: bool = False
    # The repeated ones, torch's own among them.
    layers: tuple[str, ...] = ()
    # Linear layers of one module that are given the same tensor, in the order of their calls.
    joinable: tuple[tuple[str, ...], ...] = ()
    # Attention of a few queries under a boolean mask, as over a static KV cache.
    has_decode_attention: bool = False


@dataclass(frozen=True)
class TrialInput:
    name: str
    # The inputs, with what they should give.
    file: Path
    eager_raises: bool
    is_made_up: bool


@dataclass
class TrialInputs:
    inputs: list[TrialInput] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


@dataclass
class Artifacts:
    """A model on one device, with what it should give there."""

    model: ModelInfo
    snapshot: Path
    reference: Path
    notices: list[Notice] = field(default_factory=list)
    data_bytes: int = 0
    # What eager needs for a call, beyond weights and inputs.
    working_bytes: int = 0
    free_gpu_bytes: int | None = None
    gpu_name: str | None = None
    # What eager's calls showed: state that moves on, random results, and a backward pass.
    accumulates: bool = False
    keeps_state: bool = False
    draws_random: bool = False
    trains: bool = False
    # The half type to which it autocasts, by --autocast or in its own code.
    autocast: str | None = None
    # For a quantized model: what quantizing costs, and what stands in for the dtype's floor.
    quantization_error: float | None = None
    floor: float | None = None
    # For a command that times the example and verifies all calls: what those should give.
    traits: ModelTraits = field(default_factory=ModelTraits)
    calls: Path | None = None
    # Made when the first path needs them.
    trials: TrialInputs | None = None
    # It is the model again at a higher precision, to tell rounding from a fault.
    is_upcast: bool = False
