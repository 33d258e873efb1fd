"""What a path declares about itself, which the parent reads without importing it."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class PathInfo:
    """What a path declares: its file's `CAPABILITIES`, and one entry of its `VARIANTS`."""

    name: str
    module: str
    summary: str
    # Shared by the variants of one file.
    compiler: str
    # The kinds of device on which it runs unless --paths says otherwise.
    default_on: tuple[str, ...] = ()
    # None for a path from another package, which is handed them and may read them or not.
    takes_compile_options: bool | None = False
    # It runs a graph from `torch.export`, which freezes Python state.
    exports: bool = False
    # It compiles one graph, and never another for new shapes.
    one_graph: bool = False
    # What may follow its colon besides `VARIANTS`: any name, or one from [tool.crosspath.variants].
    more_variants: Literal["any", "declared"] | None = None
    # How it runs a model that is split over ranks, or else why it cannot.
    ranks: Literal["processes", "mesh"] | None = None
    no_ranks: str = "only the eager, inductor, torch: and xla paths can take --ranks"
    # It times its own candidates while compiling, and so needs the device to itself.
    autotunes: bool = False
    # For `shapes`: how it meets new shapes, and whether it exists for that command alone.
    strategy: str = "default"
    shapes_only: bool = False
    # It writes a whole text by itself, and so exists for `generate` alone.
    only_generates: bool = False
    # Rough needs, used only to plan: start the slowest first, and see what fits in memory.
    compile_effort: int = 1
    weight_copies: float = 2
    # Its name promises that every kernel is generated, which the profiler has to confirm.
    forbids_libraries: bool = False
    # What `export` writes: files that run without the model's code, or settings to apply to it.
    ships: Literal["stand-alone", "settings"] | None = None
    # For a variant from `[tool.crosspath.variants]`, or from `tune`.
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def complexity(self) -> int:
        return 0 if self.compiler == "eager" else 1 + bool(self.variant) + 2 * self.exports

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]
