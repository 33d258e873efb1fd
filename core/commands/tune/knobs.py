"""What `tune` can change about a path, where each change applies, and what it may gain."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from crosspath.commands.tune.records import TuneResult
from crosspath.records.artifacts import ModelTraits
from crosspath.records.case import Case
from crosspath.records.kernels import Limit
from crosspath.records.path_info import PathInfo

_FIXES_FOR_BREAKS = {
    "tensor-to-python": "capture_scalar_outputs",
    "data-dependent-shape": "capture_dynamic_output_shape_ops",
    "recurrent-module": "allow_rnn",
}


@dataclass(frozen=True)
class Knob:
    name: str
    # For planning only: the share of the time under each limit that it may save, and how long it
    # takes to compile beside the path without it. At 0, it uses the same graph.
    saves: Mapping[Limit, float] = field(hash=False)
    effort: float = 1.0
    # One change of a group replaces another.
    group: str = ""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    transforms: Mapping[str, Any] = field(default_factory=dict, hash=False)
    threads: int | None = None
    autotunes: bool = False

    @property
    def bits(self) -> int | None:
        """For a quantization, those that it keeps of each weight."""
        return {"int8": 8, "fp8": 8, "int4": 4}.get(self.name)

    @property
    def is_lossy(self) -> bool:
        return self.group == "precision"


@dataclass(frozen=True)
class SearchContext:
    """What decides which changes are worth a try."""

    # The default's.
    case: Case
    dtype: str
    traits: ModelTraits
    allows_error: bool
    exports: bool
    # The default's row, as far as it has come.
    default: Callable[[], TuneResult]


def knobs_for(path: PathInfo, at: SearchContext) -> dict[str, Knob]:
    """In the order in which a row's name lists them."""
    own = _BY_COMPILER.get(path.compiler)
    found = list(own(path, at)) if own else []
    if path.compiler != "xla":  # its thread count is the whole process's, so no loader may set it
        found += _threads(at)
    if own and at.allows_error:
        found += _precisions(path, at)
    return {change.name: change for change in found}


def _eager(path: PathInfo, at: SearchContext) -> Iterator[Knob]:
    if at.case.device.startswith("cuda") and not at.case.spec.train:
        yield Knob("captured", {"launches": 0.95}, group="graphs", transforms={"captured": True})
    if at.traits.has_convolutions:
        yield Knob("channels-last", {"compute": 0.15}, transforms={"channels_last": True})


def _inductor(path: PathInfo, at: SearchContext) -> Iterator[Knob]:
    on_cuda, trains = at.case.device.startswith("cuda"), at.case.spec.train
    if not path.exports:
        yield from _dynamo(at)
        if on_cuda:
            options: dict[str, Any] = {"mode": "reduce-overhead"}
            yield Knob("cudagraphs", {"launches": 0.75}, group="graphs", options=options)
    yield from (c for c in _eager(path, at) if not (path.exports and c.group == "graphs"))
    if not trains:
        saves: dict[Limit, float] = {"compute": 0.15, "memory": 0.2, "launches": 0.1}
        yield Knob("freezing", saves, options={"freezing": True})
    # On the CPU, Inductor has matmul templates only for frozen weights.
    options = {"max_autotune": True} | ({} if at.case.on_gpu else {"freezing": True})
    if at.case.on_gpu or not trains:
        saves = {"compute": 0.2, "memory": 0.1}
        yield Knob("autotune", saves, 4, options=options, autotunes=True)
    if at.case.on_gpu:
        options = {"coordinate_descent_tuning": True}
        yield Knob("coordinate-descent", {"memory": 0.25}, 2, options=options, autotunes=True)


def _dynamo(at: SearchContext) -> Iterator[Knob]:
    default = at.default()
    kinds = {each.kind for each in default.breaks or ()}
    if fixes := {setting: True for kind, setting in _FIXES_FOR_BREAKS.items() if kind in kinds}:
        yield Knob("fewer-breaks", {"launches": 0.5, "memory": 0.3}, options=fixes)
    is_troubled = bool(kinds) or default.status not in ("ok", "not_run") or not default.took_effect
    saves: dict[Limit, float] = {"launches": 0.3, "memory": 0.3} if is_troubled else {}
    if at.traits.has_blocks:
        yield Knob("blocks", saves, 0.3, "regions", transforms={"regions": "blocks"})
    if is_troubled:
        yield Knob("submodules", saves, 1.5, "regions", transforms={"regions": "submodules"})
    if at.traits.dynamic_axes and not at.traits.is_inferred:
        saves = {"launches": 0.2, "memory": 0.2}
        yield Knob("static", saves, len(at.traits.labels) / 2, options={"dynamic": False})


def _onnx(path: PathInfo, at: SearchContext) -> Iterator[Knob]:
    saves: dict[Limit, float] = {"launches": 0.4, "memory": 0.3}
    if at.traits.has_linear_layers:
        yield Knob("fusions", saves, options={"transformer_fusions": True})
    for level in ("extended", "basic"):
        options = {"optimization_level": level}
        yield Knob(level, {"compute": 0.08, "memory": 0.08}, 0, "level", options)


def _threads(at: SearchContext) -> Iterator[Knob]:
    """Short kernels can take longer to hand out than to run."""
    most = 1 if at.case.on_gpu else at.case.threads
    for count in sorted({most // 2, most // 4, 1} - {0, most}, reverse=True):
        saves: dict[Limit, float] = {"launches": 0.3, "memory": 0.1, "compute": 0.03}
        yield Knob(f"threads={count}", saves, 0, "threads", threads=count)


def _precisions(path: PathInfo, at: SearchContext) -> Iterator[Knob]:
    def change(name: str, compute: float, memory: float, **what: Any) -> Knob:
        return Knob(name, {"compute": compute, "memory": memory}, group="precision", **what)

    on_gpu, trains, is_onnx = at.case.on_gpu, at.case.spec.train, path.compiler == "onnx"
    if at.dtype == "float32" and at.case.device.startswith("cuda"):
        yield change("tf32", 0.7, 0, transforms={"precision": "tf32"})
    for half in ("float16", "bfloat16") if at.dtype in ("float32", "tf32") else ():
        # On the CPU only torch multiplies in a half type, and ONNX Runtime lacks bfloat16 kernels.
        is_native = on_gpu or (half == "bfloat16" and path.compiler in ("eager", "inductor"))
        if is_native and not (is_onnx and half == "bfloat16"):
            gain = 0.85 if on_gpu else 0.7
            if not trains:  # training keeps its weights in float32
                yield change(half, gain, 0.5, transforms={"precision": half})
            if path.compiler in ("eager", "inductor") and not path.exports:
                transforms = {"precision": half, "autocast": True}
                yield change(f"autocast-{half}", gain - 0.15, 0.2, transforms=transforms)
    # The layers that torch's paths quantize with are ours, so only a graph can be shipped.
    if at.traits.has_linear_layers and not trains and (path.exports or not at.exports):
        for bits in (8, 4):
            how = (
                {"options": {"weight_bits": bits}, "effort": 0}
                if is_onnx
                else {"transforms": {"precision": f"int{bits}"}}
            )
            yield change(f"int{bits}", 0.5 if bits == 8 else 0.2, 0.6 if bits == 8 else 0.4, **how)
        if on_gpu and not is_onnx:
            yield change("fp8", 0.4, 0.5, transforms={"precision": "fp8"})


_BY_COMPILER: dict[str, Callable[[PathInfo, SearchContext], Iterator[Knob]]] = {
    "eager": _eager,
    "inductor": _inductor,
    "onnx": _onnx,
    "xla": lambda path, at: iter(()),
}
