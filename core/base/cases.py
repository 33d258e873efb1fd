"""A case is one configuration: a workload on a path, at a precision, on a device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from crosspath.base.errors import CrosspathError, suggest

# It marks a folder that `watch --capture` wrote.
CAPTURE_FILE = "capture.json"
HF_SIZES = {"batch": 1, "seq": 64, "layers": None}
VISION_LIBRARIES = ("timm", "torchvision")
VISION_SIZES = {"batch": 1, "size": None}


@dataclass(frozen=True)
class Decoding:
    """Makes a language model into its decode step, over a static KV cache."""

    # Set by `generate`. Otherwise the cache is filled at once, and a call makes one token.
    generates: bool = False
    new_tokens: int = 64
    # With none, the prompts are random tokens.
    prompts: tuple[str, ...] = ()
    chat: bool = False
    # Further lengths of prompt, for which the cache has room too.
    lengths: tuple[int, ...] = ()
    # The step is to ship: its cache starts empty, it takes prompts, and it raises when full.
    for_export: bool = False


@dataclass(frozen=True)
class Recipe:
    """How to make a model, as far as that is known without running anything."""

    name: str
    kind: Literal["block", "file", "module", "hf", "timm", "torchvision", "pt2", "live", "captured"]
    source: str
    function: str = "build"
    params: dict[str, Any] = field(default_factory=dict, hash=False)
    # The keys that `params` may hold, where they are known without importing the user's code.
    sizes: Mapping[str, Any] | None = field(default=None, hash=False)
    import_path: tuple[str, ...] = ()
    # Keys that it may lack: among several models, a `--set` key need only suit one.
    optional: frozenset[str] = frozenset()
    # For a library's model: fetch no weights; let an `hf:` repository's own Python run.
    random_weights: bool = False
    remote_code: bool = False
    # A file of tensors, named after the parameters of `forward`.
    inputs_file: str | None = None
    # Stands for the whole model, with the inputs that it first gets there.
    submodule: str | None = None
    train: bool = False
    decoding: Decoding | None = None

    @property
    def is_from_library(self) -> bool:
        """Its weights are downloaded, and its code is not the user's to edit."""
        return self.kind in ("hf", *VISION_LIBRARIES)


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


@dataclass(frozen=True)
class Tweaks:
    """What `tune` does to a model besides choosing a path and that path's options."""

    # "tf32", a half type or a quantisation scheme. Inputs and outputs keep their dtypes.
    precision: str | None = None
    autocast: bool = False
    channels_last: bool = False
    # Compile only the repeated blocks, or only the submodules that have no graph break.
    regions: Literal["blocks", "submodules"] | None = None
    # Capture the whole call, with Python and guards left out, as one CUDA graph.
    captured: bool = False


@dataclass(frozen=True)
class Origin:
    """For `--against`: another commit or installation, in which a case's workers run."""

    # As in "at HEAD~1".
    label: str
    python: str
    folder: Path
    search_path: tuple[str, ...]
    # The case's recipe, as it is found there.
    recipe: Recipe


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    path: PathInfo
    device: str = "cpu"
    # None leaves the model as it was built.
    dtype: str | None = None
    autocast: bool = False
    quantize: str | None = None
    compile_options: dict[str, Any] = field(default_factory=dict, hash=False)
    threads: int = 1
    ranks: int = 1
    seed: int = 0
    tolerance: float | None = None
    # Counts the rows of a path that was named more than once.
    repeat: int = 1
    tweaks: Tweaks = Tweaks()
    # Whether an exported graph leaves open the axes that change over the model's calls.
    open_axes: bool = False
    # Listing Inductor's kernels changes its cache keys, which cache artefacts have to keep.
    lists_kernels: bool = True
    # A folder for files that are slow to make, shared by the cases that have the same graph.
    shelf: Path | None = None
    # Its graph is to ship, so it checks what eager checks, and refuses what it cannot follow.
    for_export: bool = False
    origin: Origin | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def label(self) -> str:
        """For people: nothing reads it back."""
        repeat = f" #{self.repeat}" if self.repeat > 1 else ""
        return self.path.name + repeat + (f"+{self.quantize}" if self.quantize else "")


def refuse_unknown_params(given: Iterable[str], known: Iterable[str], names: Sequence[str]) -> None:
    keys = list(dict.fromkeys(known))
    for key in given:
        if key not in keys:
            raise CrosspathError(
                f"{', '.join(names)}: there is no setting {key!r}.{suggest(key, keys)}",
                f"The keys are: {', '.join(keys)}." if keys else "It takes no settings.",
            )
