"""Which parts of a model export, when the whole does not."""

from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan


class FindExportable(Request[tuple[dict[str, float], bool] | None], frozen=True):
    """The largest such submodules with their shares of eager's time, and whether all were tried.

    None if the whole model does export.
    """

    plan: Plan
