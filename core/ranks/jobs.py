"""Which worker runs a path over several ranks."""

from crosspath.measure.plans import Plan
from crosspath.paths.registry import PathInfo
from crosspath.records import RunResult
from crosspath.settings import Settings
from crosspath.workers.messages import StageListener, Unsupported

_PROCESSES = "crosspath.ranks.team:Team"
_JOBS = {
    "crosspath.paths.eager": _PROCESSES,
    "crosspath.paths.inductor": _PROCESSES,
    "crosspath.paths.dynamo": _PROCESSES,
    "crosspath.paths.xla.path": "crosspath.ranks.trials:MeshTrial",
}


def job_for(path: PathInfo, ranks: int) -> str | None:
    """None for one rank, which needs no worker of a special kind."""
    return _JOBS.get(path.module, f"{__name__}:Unsplittable") if ranks > 1 else None


class Unsplittable:
    def __init__(
        self, enter: StageListener, path: PathInfo, device: str, settings: Settings
    ) -> None:
        self._path = path

    def verify(self, plan: Plan, row: RunResult) -> RunResult:
        if self._path.module.startswith("crosspath.paths.onnx"):
            raise Unsupported("standard ONNX has no collective ops, so it cannot take --ranks")
        raise Unsupported("only the eager, inductor, torch: and xla paths can take --ranks")
