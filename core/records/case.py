"""A case is one configuration: a workload on a path, at a precision, on a device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from crosspath.base.errors import CrosspathError, suggest
from crosspath.records.path_info import PathInfo

# It marks a folder that `watch --capture` wrote.
CAPTURE_FILE = "capture.json"
HF_SIZES = {"batch": 1, "seq": 64, "layers": None}
CAPTURE_SIZES = {"batch": None, "seq": None, "size": None}
VISION_LIBRARIES = ("timm", "torchvision")
VISION_SIZES = {"batch": 1, "size": None}

SEQUENCE_AXIS = 1
# The knob whose layers only a call of the model shows.
JOINED = "joined"
USUAL_PROMPT = "Once upon a time"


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
class ModelSpec:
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
class Buckets:
    """One dimension that is padded with zeros, up to the next of a few sizes."""

    # Where it is: an argument's name with an axis, and an output's position with an axis.
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[int, int], ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class ModelTransforms:
    """What a knob does to a model, besides setting its path's options."""

    # "tf32", a half type or a quantization scheme. Inputs and outputs keep their dtypes.
    precision: str | None = None
    autocast: bool = False
    # With a half type: the modules that stay in float32, as does the code of those around them.
    kept: tuple[str, ...] = ()
    # The modules whose activations are computed again in the backward pass.
    checkpointed: tuple[str, ...] = ()
    # Edited files of `kernels --extract`, whose kernels take the place of the compiler's own.
    kernel_files: tuple[str, ...] = ()
    # Linear layers that read one tensor, and become one matmul.
    joined: tuple[tuple[str, ...], ...] = ()
    # Attention of a few queries reads only the keys that its mask shows.
    filled: bool = False
    # A linear layer on one row runs a kernel of ours.
    matvec: bool = False
    channels_last: bool = False
    # Compile only the repeated blocks, or only the submodules that have no graph break.
    regions: Literal["blocks", "submodules"] | None = None
    # Capture the whole call, with Python and guards left out, as one CUDA graph.
    captured: bool = False
    buckets: tuple[Buckets, ...] = ()


@dataclass(frozen=True)
class Revision:
    """For `--against`: another commit or installation, in which a case's workers run."""

    # As in "at HEAD~1".
    label: str
    python: str
    folder: Path
    search_path: tuple[str, ...]
    # The case's spec, as it is found there.
    spec: ModelSpec


@dataclass(frozen=True)
class Case:
    spec: ModelSpec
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
    transforms: ModelTransforms = ModelTransforms()
    # Whether an exported graph leaves open the axes that change over the model's calls.
    dynamic_dims: bool = False
    # Its calls have too many shapes for anything to be built for each.
    many_shapes: bool = False
    # Listing Inductor's kernels changes its cache keys, which cache artefacts have to keep.
    lists_kernels: bool = True
    # A folder for files that are slow to make, shared by the cases that have the same graph.
    artifact_dir: Path | None = None
    # Its graph is to ship, so it checks what eager checks, and refuses what it cannot follow.
    for_export: bool = False
    # It is compiled to take eager's random numbers, and is never timed.
    same_draws: bool = False
    # Each timed call gets other values, so that an edited kernel gains nothing by keeping results.
    # That slows a short call, so the rows that such a kernel is set against have it too.
    varies_inputs: bool = False
    revision: Revision | None = None
    # For a command with a reference of its own kind: the function that makes it, as MODULE:NAME.
    oracle: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def label(self) -> str:
        """For people: nothing reads it back."""
        repeat = f" #{self.repeat}" if self.repeat > 1 else ""
        quantized = [self.quantize] if self.quantize else []
        return "+".join([self.path.name + repeat, *self.path.changes, *quantized])


def refuse_unknown_params(given: Iterable[str], known: Iterable[str], names: Sequence[str]) -> None:
    keys = list(dict.fromkeys(known))
    for key in given:
        if key not in keys:
            raise CrosspathError(
                f"{', '.join(names)}: there is no setting {key!r}.{suggest(key, keys)}",
                f"The keys are: {', '.join(keys)}." if keys else "It takes no settings.",
            )


@dataclass(frozen=True)
class Sharding:
    """Names are dotted, from the model itself."""

    ranks: int
    # Whole-number attributes that each rank has a share of, such as a count of heads.
    counts: tuple[str, ...] = ()
    # Linear layers of which each rank makes some of the output features.
    columns: tuple[str, ...] = ()
    # Linear layers of which each rank reads some of the input features. Their results are summed.
    rows: tuple[str, ...] = ()
    # Modules that work on a rank's slice of the sequence, and whose results are gathered.
    # With any, the first input, the first output and the sums of `rows` are such slices too.
    sequence: tuple[str, ...] = ()


def threads_a_rank(threads: int, ranks: int) -> int:
    return max(1, threads // ranks)
