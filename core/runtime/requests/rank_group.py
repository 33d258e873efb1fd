"""A case that runs as several processes."""

from crosspath.runtime.protocol import Open


class OpenRankGroup(Open, frozen=True):
    """It then takes the requests that one case's worker does."""
