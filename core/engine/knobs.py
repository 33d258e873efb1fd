"""What can be changed about a path: the knobs that paths share, and those that one declares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, Literal, TypeVar

import msgspec

from crosspath.base.errors import CrosspathError, first_line, one_of
from crosspath.engine.replacing import REPLACED, with_kernels
from crosspath.records.artifacts import ModelTraits
from crosspath.records.case import JOINED, Case, ModelTransforms
from crosspath.records.kernels import Limit
from crosspath.records.measurements import RunResult
from crosspath.records.path_info import PathInfo

_FIXES_FOR_BREAKS = {
    "tensor-to-python": "capture_scalar_outputs",
    "data-dependent-shape": "capture_dynamic_output_shape_ops",
    "recurrent-module": "allow_rnn",
}

Row = TypeVar("Row", bound=RunResult)
Condition = Literal[
    "cpu", "gpu", "cuda", "inference", "convolutions", "linear-layers", "float32", "full-precision",
    "no-torch-export", "may-import-crosspath", "training", "joinable-layers", "decode-attention",
]  # fmt: skip


@dataclass(frozen=True)
class Knob:
    name: str
    # For planning only: the share of the time under each limit that it may save, and how long it
    # takes to compile beside the path without it. At 0, it uses the same graph.
    saves: Mapping[Limit, float] = field(default_factory=dict, hash=False)
    effort: float = 1.0
    # One knob of a group replaces another.
    group: str = ""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    transforms: Mapping[str, Any] = field(default_factory=dict, hash=False)
    threads: int | None = None
    autotunes: bool = False
    # It makes another graph, though at no more effort.
    recompiles: bool = False
    # For a quantization, those that it keeps of each weight.
    bits: int | None = None
    # For a half type with a precision plan: the knob without one, which has to fail first.
    after: str = ""
    # For one that trades time for memory, about the share of activations that it keeps.
    keeps: float | None = None
    # It compiles or records again for each shape.
    per_shape: bool = False
    # Whether a stand-alone loader can do the same.
    ships: bool = True
    # It is tried only where all of these hold.
    needs: tuple[Condition, ...] = ()

    @property
    def is_lossy(self) -> bool:
        return self.group == "precision"


@dataclass(frozen=True)
class SearchContext(Generic[Row]):
    """What decides which changes are worth a try."""

    # The default's.
    case: Case
    dtype: str
    traits: ModelTraits
    # By --train, or as a step function.
    trains: bool
    allows_error: bool
    exports: bool
    # The default's row, as far as it has come.
    default: Callable[[], Row]
    kernel_files: tuple[str, ...] = ()
    # Nobody has looked inside the model, so a worker will refuse a change that does not apply.
    is_unseen: bool = False

    def ships(self, path: PathInfo) -> bool:
        """Whether its winner would be exported to stand alone."""
        return self.exports and path.export_kind == "stand-alone"


def knobs_for(path: PathInfo, at: SearchContext) -> dict[str, Knob]:
    """In the order in which a row's name lists them."""
    holding = _conditions(path, at)
    knobs = [knob for declared in path.knobs for knob in _expanded(declared, path, at)]
    if at.kernel_files and path.replacing_module:
        knobs.insert(0, Knob(REPLACED, transforms={"kernel_files": at.kernel_files}))
    return {
        knob.name: knob
        for knob in knobs
        if holding.issuperset(knob.needs) and (at.allows_error or not knob.is_lossy)
        if knob.ships or not at.ships(path)
    }


def with_knobs(case: Case, knobs: Sequence[Knob]) -> Case:
    options = {key: value for knob in knobs for key, value in knob.options.items()}
    transforms = {key: value for knob in knobs for key, value in knob.transforms.items()}
    path = replace(
        case.path,
        options=case.path.options | options,
        autotunes=case.path.autotunes or any(knob.autotunes for knob in knobs),
        changes=tuple(knob.name for knob in knobs),
    )
    threads = next((knob.threads for knob in knobs if knob.threads), case.threads)
    case = replace(case, path=path, transforms=ModelTransforms(**transforms), threads=threads)
    return with_kernels(case, case.transforms.kernel_files)


def _expanded(declared: str | dict[str, Any], path: PathInfo, at: SearchContext) -> list[Knob]:
    """Fields given with a shared knob's name replace its own, but add to its needs."""
    given = {"name": declared} if isinstance(declared, str) else declared
    try:
        own = msgspec.convert(given, Knob)
        for key in given:
            one_of([each.name for each in fields(Knob)], key, "field")
        shared = _shared(path, at)
        if isinstance(declared, str):
            one_of(shared, declared, "shared knob")
    except (CrosspathError, msgspec.ValidationError) as error:
        raise CrosspathError(
            f"a knob of {path.name} is not declared rightly: {first_line(error)}",
            f"Mend KNOBS in {path.module}.",
        ) from error
    if own.name not in shared:
        return [own]
    changed = {key: getattr(own, key) for key in given.keys() - {"name", "needs"}}
    # A precision plan is made of our transforms.
    knobs = (knob for knob in shared[own.name] if not (knob.after and "transforms" in changed))
    return [replace(knob, **changed, needs=knob.needs + own.needs) for knob in knobs]


def _conditions(path: PathInfo, at: SearchContext) -> set[Condition]:
    case = at.case
    holds: dict[Condition, bool] = {
        "cpu": not case.on_gpu,
        "gpu": case.on_gpu,
        "cuda": case.device.startswith("cuda"),
        "inference": not case.spec.train,
        "training": at.trains,
        "convolutions": at.traits.has_convolutions,
        "linear-layers": at.traits.has_linear_layers or at.is_unseen,
        "joinable-layers": bool(at.traits.joinable) or at.is_unseen,
        "decode-attention": at.traits.has_decode_attention or at.is_unseen,
        "float32": at.dtype == "float32",
        "full-precision": at.dtype in ("float32", "tf32"),
        "no-torch-export": not path.uses_torch_export,
        # Of a change that is made of our own layers or kernels, only a graph can be shipped.
        "may-import-crosspath": path.uses_torch_export or not at.exports,
    }
    return {condition for condition, is_true in holds.items() if is_true}


def _shared(path: PathInfo, at: SearchContext) -> dict[str, list[Knob]]:
    captured = Knob(
        "captured",
        {"launches": 0.95},
        group="graphs",
        transforms={"captured": True},
        per_shape=True,
        needs=("cuda", "inference", "no-torch-export"),
    )
    channels_last = Knob(
        "channels-last",
        {"compute": 0.15},
        transforms={"channels_last": True},
        needs=("convolutions",),
    )
    checkpoint = Knob(
        "checkpoint",
        group="memory",
        transforms={"checkpointed": at.traits.layers},
        keeps=1 / max(len(at.traits.layers), 1),
        needs=("no-torch-export",),
    )
    joined = Knob(
        JOINED,
        {"launches": 0.15, "memory": 0.05},
        transforms={"joined": at.traits.joinable},
        needs=("joinable-layers",),
    )
    precisions = {knob.name: [knob, *_with_a_plan(knob, at)] for knob in _precisions(at)}
    return precisions | {
        "captured": [captured],
        "channels-last": [channels_last],
        JOINED: [joined],
        "checkpoint": [checkpoint] if at.traits.layers and at.case.spec.train else [],
        "dynamo": [] if path.uses_torch_export else list(_dynamo(at)),
        "threads": list(_threads(at)),
        "buckets": list(_buckets(at)),
    }


def _dynamo(at: SearchContext) -> Iterator[Knob]:
    default = at.default()
    kinds = {each.kind for each in default.compilation.breaks or ()}
    if fixes := {setting: True for kind, setting in _FIXES_FOR_BREAKS.items() if kind in kinds}:
        yield Knob("fewer-breaks", {"launches": 0.5, "memory": 0.3}, options=fixes)
    is_troubled = (
        bool(kinds)
        or default.status not in ("ok", "not_run")
        or not default.compilation.took_effect
    )
    saves: dict[Limit, float] = {"launches": 0.3, "memory": 0.3} if is_troubled else {}
    if at.traits.has_blocks:
        yield Knob("blocks", saves, 0.3, "regions", transforms={"regions": "blocks"})
    if is_troubled:
        yield Knob("submodules", saves, 1.5, "regions", transforms={"regions": "submodules"})
    if at.traits.dynamic_axes and not at.traits.is_inferred:
        saves = {"launches": 0.2, "memory": 0.2}
        effort, options = len(at.traits.labels) / 2, {"dynamic": False}
        yield Knob("static", saves, effort, "shapes", options, per_shape=True)


def _buckets(at: SearchContext) -> Iterator[Knob]:
    for count, plans in at.traits.traffic.buckets.items():
        # With few buckets, the padding uses up what fixed shapes gain in the kernels.
        gain = 0.2 - 0.3 / count
        saves: dict[Limit, float] = {"launches": 0.4, "memory": gain, "compute": gain}
        effort = max(count / 2, 1)
        name, transforms = f"buckets={count}", {"buckets": plans}
        yield Knob(name, saves, effort, "shapes", transforms=transforms, ships=False)


def _threads(at: SearchContext) -> Iterator[Knob]:
    """Short kernels can take longer to hand out than to run."""
    most = 1 if at.case.on_gpu else at.case.threads
    for count in sorted({most // 2, most // 4, 1} - {0, most}, reverse=True):
        saves: dict[Limit, float] = {"launches": 0.3, "memory": 0.1, "compute": 0.03}
        yield Knob(f"threads={count}", saves, 0, "threads", threads=count)


def _precisions(at: SearchContext) -> Iterator[Knob]:
    def knob(name: str, compute: float, memory: float, *needs: Condition, **more: Any) -> Knob:
        saves: dict[Limit, float] = {"compute": compute, "memory": memory}
        more.setdefault("transforms", {"precision": name})
        return Knob(name, saves, group="precision", needs=needs, **more)

    yield knob("tf32", 0.7, 0, "float32", "cuda")
    gain = 0.85 if at.case.on_gpu else 0.7
    for half in ("float16", "bfloat16"):
        native: tuple[Condition, ...] = ("gpu",) if half == "float16" else ()
        # Training keeps its weights in float32.
        yield knob(half, gain, 0.5, "full-precision", "inference", *native)
        autocast = {"precision": half, "autocast": True}
        needs: tuple[Condition, ...] = ("full-precision", "no-torch-export", *native)
        yield knob(f"autocast-{half}", gain - 0.15, 0.2, *needs, transforms=autocast)
    needs = ("linear-layers", "inference", "may-import-crosspath")
    yield knob("int8", 0.5, 0.6, *needs, bits=8)
    yield knob("int4", 0.2, 0.4, *needs, bits=4)
    yield knob("fp8", 0.4, 0.5, *needs, "gpu", bits=8)


def _with_a_plan(knob: Knob, at: SearchContext) -> Iterator[Knob]:
    """Inference casts its weights, and training autocasts."""
    is_half = knob.transforms["precision"] in ("float16", "bfloat16")
    if is_half and bool(knob.transforms.get("autocast")) == at.case.spec.train:
        saves = {limit: 0.9 * share for limit, share in knob.saves.items()}
        yield replace(knob, name=f"mixed-{knob.name}", saves=saves, after=knob.name)
