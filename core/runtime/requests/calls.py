"""A model's other calls, for the commands that time its example and have to be right on all."""

from pathlib import Path

from crosspath.base.tuning import Called
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan, Survey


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
