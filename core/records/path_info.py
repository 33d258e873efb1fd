"""What a path declares about itself, which the parent reads without importing it."""

from dataclasses import dataclass, field
from typing import Any, Literal

# Every other path is set against the first. The second is what a user would try first.
EAGER, DEFAULT_PATH = "eager", "inductor"


@dataclass(frozen=True)
class PathInfo:
    """A module's `CAPABILITIES`, one entry of its `VARIANTS`, and its `KNOBS`."""

    name: str
    module: str
    summary: str
    # Shared by the variants of one file.
    compiler: str
    # Those whose versions a run records, and `diff` holds against its rows.
    packages: tuple[str, ...] = ()
    # The kinds of device on which it runs unless --paths says otherwise: in most commands, and
    # in `generate`.
    default_on: tuple[str, ...] = ()
    generates_on: tuple[str, ...] = ()
    # Its place among the paths that `tune` tries unless --paths says otherwise.
    tune_order: int | None = None
    # For each kind of device on which `doctor` calls its `probe`, what to do if that fails.
    probes: dict[str, str] = field(default_factory=dict, hash=False)
    # None for a path from another package that does not say, and may read them or not.
    takes_compile_options: bool | None = False
    # It runs a graph from `torch.export`, which freezes Python state.
    uses_torch_export: bool = False
    # It compiles one graph, and never another for new shapes.
    one_graph: bool = False
    # It has a backward pass.
    trains: bool = True
    # With `Target.same_draws`, it draws its random numbers by calling torch's own ops.
    takes_draws: bool = False
    # The module that runs it with edited kernels, for --replace-kernels.
    replacing_module: str | None = None
    # What may follow its colon besides `VARIANTS`: any name, or one from [tool.crosspath.variants].
    more_variants: Literal["any", "declared"] | None = None
    # What follows its colon names an export's folder, or a file that ends in one of these.
    file_suffixes: tuple[str, ...] = ()
    # How it runs a model that is split over ranks, or else why it cannot. A mesh has a module.
    ranks: Literal["processes", "mesh"] | None = None
    mesh_module: str | None = None
    no_ranks: str = "only the eager, inductor, torch: and xla paths can take --ranks"
    # It times its own candidates while compiling, and so needs the device to itself.
    autotunes: bool = False
    # For `shapes`: how it meets new shapes, and whether it exists for that command alone.
    strategy: str = "default"
    shapes_only: bool = False
    # It is a transformers model's own way to write a text, and so exists for `generate` alone.
    only_generates: bool = False
    # For `generate` alone: it is its compiler with these knobs turned, each where it applies.
    stands_for: tuple[str, ...] = ()
    # Rough needs, used only to schedule: start the slowest first, and see what fits in memory.
    compile_effort: int = 1
    weight_copies: float = 2
    # Its name promises that every kernel is generated, which the profiler has to confirm.
    forbids_libraries: bool = False
    # What `export` writes: files that run without the model's code, or settings to apply to it.
    export_kind: Literal["stand-alone", "settings"] | None = None
    # For `tune --for startup`: each remedy that its `startup_lines` has, where "" is the path as
    # it comes, and whether a warm start keeps the compilers' caches or only the remedy's own files.
    remedies: dict[str, Literal["caches", "files"]] = field(default_factory=dict, hash=False)
    # What `tune` may change: the name of a shared knob, or the fields of one.
    knobs: tuple[str | dict[str, Any], ...] = field(default=("threads",), hash=False)
    # For a variant from `[tool.crosspath.variants]`, or from `tune`.
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    # The names of the knobs that are turned.
    changes: tuple[str, ...] = ()

    @property
    def is_eager(self) -> bool:
        return self.compiler == EAGER

    @property
    def is_for_generate(self) -> bool:
        return self.only_generates or bool(self.stands_for)

    @property
    def complexity(self) -> int:
        own = 1 + bool(self.variant) + (2 if self.uses_torch_export else 0)
        return len(self.changes) + (0 if self.is_eager else own)

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]
