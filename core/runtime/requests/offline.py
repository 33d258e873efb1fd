"""Generating kernels for a chip, which the case has as its device."""

from dataclasses import dataclass
from typing import ClassVar

from crosspath.base.records import Inspected, Listed, Verified
from crosspath.runtime.protocol import Open, Request


@dataclass(kw_only=True)
class Generated(Listed, Inspected, Verified):
    """Nothing ran, so most figures stay empty."""


class OpenGenerator(Open, frozen=True):
    preload = ("crosspath.worker.tracing",)
    # So that the answer is the same on a machine that has a GPU.
    variables: ClassVar[dict[str, str]] = {"CUDA_VISIBLE_DEVICES": ""}


class Generate(Request[Generated], frozen=True):
    stages: bool
