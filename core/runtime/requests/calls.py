"""A model's other calls, for the commands that time its example and have to be right on all."""

from dataclasses import dataclass, field
from pathlib import Path

from crosspath.base.tuning import Called
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan


@dataclass
class Survey:
    """What the builder sees in a model."""

    # One for each call, or none.
    labels: list[str] = field(default_factory=list)
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    # The calls are ours, made by resizing the example.
    is_inferred: bool = False
    has_convolutions: bool = False
    has_linear_layers: bool = False
    has_blocks: bool = False


class SurveyModel(Request[Survey], frozen=True):
    """For a builder, after `Build`. It settles the calls that the snapshot holds."""

    # Whether to make calls of other sizes for token inputs, if the model has no calls.
    infer: bool


class PlanExample(Request[Plan], frozen=True):
    """As `MakePlan` would be if the model had no calls."""

    device: str
    reference: Path


class SendCalls(Request[Called], frozen=True):
    """After `Verify`."""

    reference: Path
    labels: list[str]
