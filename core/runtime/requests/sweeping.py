"""Sending a sequence of calls through one case."""

from crosspath.base.records import Swept
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan


class Sweep(Request[Swept], frozen=True):
    plan: Plan
