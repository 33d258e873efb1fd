"""What the parent knows about a model that a worker has built."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crosspath.models.workload.recipe import Recipe
from crosspath.paths.registry import PathInfo
from crosspath.ranks.sharding import Sharding
from crosspath.records import Result
from crosspath.settings import Settings
from crosspath.workers.messages import Failure


@dataclass
class Model:
    recipe: Recipe
    # Those of the `--set` values that this model takes.
    params: dict[str, Any]
    dtype: str
    mode: str
    warnings: list[str] = field(default_factory=list)
    fingerprint: str | None = None
    weight_bytes: int | None = None
    # How many tokens one call processes, where that applies. For `shapes`, the first call.
    tokens: int | None = None
    quantize: str | None = None
    notes: list[str] = field(default_factory=list)
    # For `shapes`: a name for each call, and the axes of each input that change over them.
    step_labels: list[str] = field(default_factory=list)
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    # With --ranks.
    sharding: Sharding | None = None

    def describe(self, row: Result, settings: Settings) -> None:
        """Fills in the part of a row's key that the model decides."""
        row.params, row.dtype, row.mode = self.params, self.dtype, self.mode
        row.fingerprint, row.autocast = self.fingerprint, settings.autocast
        row.train, row.quantize = self.recipe.train, self.quantize
        row.ranks = self.sharding.ranks if self.sharding else 1
        row.notes += self.notes
        row.warnings += self.warnings
        if row.path.startswith(("inductor", "dynamo", "torch:")):
            row.options = settings.compile_options


@dataclass
class Plan:
    """A model on one device, with what it should give there."""

    model: Model
    device: str
    snapshot: Path
    reference: Path
    # Set if eager cannot run here, which leaves nothing to compare with.
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    data_bytes: int = 0
    # What eager needs for a call, beyond weights and inputs.
    working_bytes: int = 0
    free_gpu_bytes: int | None = None
    # With --quantize, the same for the quantised model; and on that plan, what quantising costs.
    quantised: "Plan | None" = None
    quantization_error: float | None = None
    # Stands in for the dtype's floor.
    floor: float | None = None

    def for_path(self, path: PathInfo) -> "Plan":
        return self.quantised if path.quantize and self.quantised else self

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"
