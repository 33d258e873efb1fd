"""The paths that exist, found without importing any of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError, suggest
from crosspath.base.frames import package_folder
from crosspath.engine.catalog import Declarations
from crosspath.engine.config import find_config
from crosspath.records.path_info import PathInfo

ENTRY_POINT_GROUP = "crosspath.paths"


def _declared() -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each built-in path's module, its `CAPABILITIES` and its `VARIANTS`."""
    folder = package_folder("crosspath.paths")
    for file in sorted(
        [*folder.glob("*.py"), *folder.glob("inductor/*.py"), *folder.glob("[ox]*/path.py")]
    ):
        module = ".".join(["crosspath.paths", *file.relative_to(folder).with_suffix("").parts])
        declared = Declarations(file)
        if capabilities := declared.literal("CAPABILITIES", None):
            yield module, capabilities, declared.literal("VARIANTS", {})


@cache
def known_paths() -> dict[str, PathInfo]:
    found = {
        name: PathInfo(name, module, **capabilities | traits)
        for module, capabilities, variants in _declared()
        for name, traits in variants.items()
    }
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        summary = f"from {entry.dist.name if entry.dist else entry.module}"
        plugin = PathInfo(entry.name, entry.module, summary, entry.name, takes_compile_options=None)
        found.setdefault(entry.name, plugin)
    return found


def choose_paths(names: Sequence[str], device: str, generating: bool = False) -> list[PathInfo]:
    usable = (path for path in known_paths().values() if generating or not path.only_generates)
    known = {path.name: path for path in usable if not path.shapes_only}
    if not names:
        kind = "cuda" if device.startswith("cuda") else "cpu"  # other GPUs have no CUDA graphs
        return [path for path in known.values() if kind in path.default_on]
    return [known.get(name) or _named_by_user(name, list(known)) for name in names]


def choose_strategies(names: Sequence[str]) -> list[PathInfo]:
    """For `shapes`. A compiler's name stands for all its strategies."""
    known = {name: path for name, path in known_paths().items() if not path.only_generates}
    chosen: list[PathInfo] = []
    for name in names or [path.name for path in choose_paths((), "cpu")]:
        its = [
            p for p in known.values() if p.name == name or (p.shapes_only and p.compiler == name)
        ]
        chosen += its or [_named_by_user(name, list(known))]
    return list(dict.fromkeys(chosen))


def _named_by_user(name: str, known: list[str]) -> PathInfo:
    """A backend of torch.compile's, a provider of ONNX Runtime's, or a project's own variant."""
    compiler, _, variant = name.partition(":")
    families = [
        PathInfo(name, m, "", **own) for m, own, _ in _declared() if own["compiler"] == compiler
    ]
    is_new = families and variant and name not in known_paths()
    path = replace(known_paths().get(compiler, families[0]), name=name) if is_new else None
    if path and path.more_variants == "any":
        return path
    variants = find_config(Path.cwd()).table.variants
    if name not in variants:
        raise _unknown_path(name, [*known, *variants])
    if not (path and path.more_variants == "declared" and variants[name]):
        raise CrosspathError(
            f"the variant {name!r} in [tool.crosspath.variants] cannot be used.",
            'Give it a new name, as "inductor:NAME" or "xla:NAME", and at least one setting.',
        )
    tunes = any("tun" in f"{key}{value}" and value for key, value in variants[name].items())
    return replace(path, options=variants[name], autotunes=tunes)


def _unknown_path(name: str, known: list[str]) -> CrosspathError:
    by_variant = {path.partition(":")[2]: path for path in known if ":" in path}
    close = suggest((by_variant | {"triton": "inductor"}).get(name, name), known)
    return CrosspathError(
        f"there is no path {name!r}.{close}",
        f"The paths are: {', '.join(known)}, onnx:PROVIDER and torch:BACKEND.",
    )
