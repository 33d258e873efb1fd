"""The paths that exist, found without importing any of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from crosspath.config import find_config
from crosspath.declarations import Declarations
from crosspath.errors import CrosspathError, suggest

ENTRY_POINT_GROUP = "crosspath.paths"


@dataclass(frozen=True)
class PathInfo:
    """One entry of a path file's `VARIANTS`."""

    name: str
    module: str
    summary: str
    # The kinds of device on which it runs unless --paths says otherwise.
    default_on: tuple[str, ...] = ()
    # It times its own candidates while compiling, and so needs the device to itself.
    autotunes: bool = False
    # For `shapes`: how it meets new shapes, and whether it exists for that command alone.
    strategy: str = "default"
    shapes_only: bool = False
    # Rough needs, used only to plan: start the slowest first, and see what fits in memory.
    compile_effort: int = 1
    weight_copies: float = 2
    # Its name promises that every kernel is generated, which the profiler has to confirm.
    forbids_libraries: bool = False
    # For a variant from `[tool.crosspath.variants]`.
    options: dict[str, Any] = field(default_factory=dict)
    # Set for the row that runs the quantised model.
    quantize: str | None = None

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]


@cache
def known_paths() -> dict[str, PathInfo]:
    folder = Path(__file__).parent
    found: dict[str, PathInfo] = {}
    for file in sorted([*folder.glob("*.py"), *folder.glob("*/path.py")]):
        module = ".".join(["crosspath.paths", *file.relative_to(folder).with_suffix("").parts])
        for name, traits in Declarations(file).literal("VARIANTS", {}).items():
            found[name] = PathInfo(name, module, **traits)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        origin = entry.dist.name if entry.dist else entry.module
        found.setdefault(entry.name, PathInfo(entry.name, entry.module, f"from {origin}"))
    return found


def choose_paths(names: Sequence[str], device: str) -> dict[str, PathInfo]:
    """The paths by row label. A path named twice gets a second row, "eager #2"."""
    known = {name: path for name, path in known_paths().items() if not path.shapes_only}
    if not names:
        kind = "cuda" if device.startswith("cuda") else "cpu"  # other GPUs have no CUDA graphs
        return {name: path for name, path in known.items() if kind in path.default_on}
    chosen, seen = {}, Counter[str]()
    for name in names:
        seen[name] += 1
        label = name if seen[name] == 1 else f"{name} #{seen[name]}"
        chosen[label] = known.get(name) or _named_by_user(name, list(known))
    return chosen


def _named_by_user(name: str, known: list[str]) -> PathInfo:
    """A backend of torch.compile's, a provider of ONNX Runtime's, or a project's own variant."""
    compiler, _, variant = name.partition(":")
    if compiler == "torch" and variant:
        return PathInfo(name, "crosspath.paths.dynamo", "a backend of torch.compile")
    if compiler == "onnx" and variant and name not in known_paths():
        return replace(known_paths()[compiler], name=name)
    variants = find_config(Path.cwd()).table.variants
    if name not in variants:
        raise _unknown_path(name, [*known, *variants])
    if compiler not in ("inductor", "xla") or not variants[name] or name in known_paths():
        raise CrosspathError(
            f"the variant {name!r} in [tool.crosspath.variants] cannot be used.",
            'Give it a new name, as "inductor:NAME" or "xla:NAME", and at least one setting.',
        )
    options = variants[name]
    tunes = any("tun" in f"{key}{value}" and value for key, value in options.items())
    return replace(known_paths()[compiler], name=name, options=options, autotunes=tunes)


def with_quantised(paths: dict[str, PathInfo], scheme: str | None) -> dict[str, PathInfo]:
    """Each path, followed by itself on the quantised model, as "eager+int8"."""
    chosen = {}
    for label, path in paths.items():
        chosen[label] = path
        if scheme:
            chosen[f"{label}+{scheme}"] = replace(path, quantize=scheme)
    return chosen


def choose_strategies(names: Sequence[str]) -> dict[str, PathInfo]:
    """For `shapes`. A compiler's name stands for all its strategies."""
    known = known_paths()
    chosen: dict[str, PathInfo] = {}
    for name in names or list(choose_paths((), "cpu")):
        if name not in known:
            chosen[name] = _named_by_user(name, list(known))
        for other, path in known.items():
            if other == name or (path.shapes_only and other.startswith(f"{name}:")):
                chosen[other] = path
    return chosen


def _unknown_path(name: str, known: list[str]) -> CrosspathError:
    by_variant = {path.partition(":")[2]: path for path in known if ":" in path}
    close = suggest((by_variant | {"triton": "inductor"}).get(name, name), known)
    return CrosspathError(
        f"there is no path {name!r}.{close}",
        f"The paths are: {', '.join(known)}, onnx:PROVIDER and torch:BACKEND.",
    )
