"""Which parts of a model export, when the whole does not."""

from crosspath.records.artifacts import Artifacts
from crosspath.runtime.protocol import Request


class FindExportable(Request[tuple[dict[str, float], bool] | None], frozen=True):
    """The largest such submodules with their shares of eager's time, and whether all were tried.

    None if the whole model does export.
    """

    handler = "commands.run.worker:find"

    artifacts: Artifacts
