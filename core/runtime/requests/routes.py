"""Taking a model out of PyTorch."""

from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan

# For each route, whether the model took it, and what came out or what stopped it.
Routes = dict[str, tuple[bool | None, str]]


class TryRoutes(Request[Routes], frozen=True):
    plan: Plan
