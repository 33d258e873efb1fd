"""The paths that exist, found without importing any of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import msgspec

from crosspath.base.errors import CrosspathError, first_line, one_of, suggest
from crosspath.base.files import stamp
from crosspath.engine.catalog import Declarations
from crosspath.engine.config import find_config
from crosspath.records.path_info import DEFAULT_PATH, PathInfo

ENTRY_POINT_GROUP = "crosspath.paths"


@dataclass(frozen=True)
class _Family:
    """The paths of one module."""

    module: str
    capabilities: dict[str, Any]
    variants: dict[str, dict[str, Any]]

    def path(self, name: str) -> PathInfo:
        traits = {"name": name, "module": self.module, "summary": ""}
        traits |= self.capabilities | self.variants.get(name, {})
        try:
            for key in traits:
                one_of([field.name for field in fields(PathInfo)], key, "trait")
            return msgspec.convert(traits, PathInfo)
        except (CrosspathError, msgspec.ValidationError) as error:
            raise _badly_declared(self.module, error) from error


def _badly_declared(module: str, error: Exception) -> CrosspathError:
    return CrosspathError(
        f"the path in {module} is not declared rightly: {first_line(error)}",
        "Mend its CAPABILITIES, VARIANTS or KNOBS, which have to be literals, or uninstall it.",
    )


def _read_family(module: str, assumed: dict[str, Any]) -> _Family:
    """`KNOBS` may stand in the module's package, to serve several modules."""
    try:
        own, package = (Declarations.of(name) for name in (module, module.rpartition(".")[0]))
        knobs = own.literal("KNOBS", package.literal("KNOBS", PathInfo.knobs))
        capabilities = assumed | {"knobs": knobs} | own.literal("CAPABILITIES", {})
        return _Family(module, capabilities, own.literal("VARIANTS", {}))
    except (ValueError, TypeError) as error:
        raise _badly_declared(module, error) from error


@cache
def _built_in() -> list[_Family]:
    names = Declarations.of("crosspath.paths").literal("BUILT_IN", ())
    return [_read_family(f"crosspath.paths.{name}", {}) for name in names]


@cache
def known_paths() -> dict[str, PathInfo]:
    found = {name: family.path(name) for family in _built_in() for name in family.variants}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        summary = f"from {entry.dist.name if entry.dist else entry.module}"
        assumed = {"summary": summary, "compiler": entry.name, "takes_compile_options": None}
        family = _read_family(entry.module, assumed)
        for name in (entry.name, *family.variants):
            found.setdefault(name, family.path(name))
    return found


def device_kind(device: str) -> str:
    """Other GPUs have no CUDA graphs, and so get the CPU's paths."""
    return "cuda" if device.startswith("cuda") else "cpu"


def choose_paths(names: Sequence[str], device: str, generating: bool = False) -> list[PathInfo]:
    usable = (path for path in known_paths().values() if generating or not path.is_for_generate)
    known = {path.name: path for path in usable if not path.shapes_only}
    if not names:
        return [path for path in known.values() if device_kind(device) in path.default_on]
    return [known.get(name) or _named_by_user(name, list(known)) for name in names]


def choose_strategies(names: Sequence[str]) -> list[PathInfo]:
    """For `shapes`. A compiler's name stands for all its strategies."""
    known = {name: path for name, path in known_paths().items() if not path.is_for_generate}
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
    plain = known_paths().get(compiler) or next(
        (each.path(name) for each in _built_in() if each.capabilities["compiler"] == compiler), None
    )
    if plain and plain.file_suffixes:
        _require_model_file(variant, plain)
        return replace(plain, name=name)
    is_new = variant and name not in known_paths()
    path = replace(plain, name=name) if plain and is_new else None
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


def _require_model_file(name: str, path: PathInfo) -> None:
    file = Path(name).expanduser()
    kinds = f"Name a {' or '.join(path.file_suffixes)} file, or a folder that `export` wrote."
    if not (name and os.path.exists(file)):  # noqa: PTH110
        raise CrosspathError(f"there is no file {name!r} for the path {path.compiler}.", kinds)
    if not (
        (file / "loader.py").is_file()
        if file.is_dir()
        else file.suffix.lower() in path.file_suffixes
    ):
        raise CrosspathError(f"{name} is not an exported model.", kinds)


def _unknown_path(name: str, known: list[str]) -> CrosspathError:
    by_variant = {path.partition(":")[2]: path for path in known if ":" in path}
    close = suggest((by_variant | {"triton": DEFAULT_PATH}).get(name, name), known)
    return CrosspathError(
        f"there is no path {name!r}.{close}",
        f"The paths are: {', '.join(known)}, onnx:PROVIDER, torch:BACKEND and file:PATH.",
    )


def path_packages() -> list[str]:
    return list(dict.fromkeys(name for path in known_paths().values() for name in path.packages))


def file_stamps(names: Sequence[str]) -> dict[str, str | None]:
    """For the paths that name a file, something that changes when that does."""
    kinds = {each.capabilities["compiler"] for each in _built_in() if each.path("").file_suffixes}
    files = {
        n: Path(n.partition(":")[2]).expanduser() for n in names if n.partition(":")[0] in kinds
    }
    return {n: stamp(str(f / "manifest.json" if f.is_dir() else f)) for n, f in files.items()}
