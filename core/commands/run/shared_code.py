"""Refuses an `--against` whose other side would run this side's code, and so hide a change."""

import contextlib
import filecmp
import importlib.metadata
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from crosspath.base.errors import CrosspathError
from crosspath.commands.run.checkout import Checkout
from crosspath.records.artifacts import ModelInfo
from crosspath.records.case import Revision

_NATIVE_SUFFIXES = (
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inl", ".cu", ".cuh", ".hip"),
    *(".pyx", ".pxd", ".rs", ".f90", ".cmake"),
)
_BUILD_FILES = ("setup.py", "CMakeLists.txt", "Makefile", "meson.build", "Cargo.toml")
_SAME_CODE = "so both sides would run the same code"


def refuse_shared_code(revision: Revision, checkout: Checkout, model: ModelInfo) -> None:
    """`model` is the other side's."""
    files = [(revision.folder / name).resolve() for name in model.sources]
    for name in _names_under(checkout.root, files):
        if name in checkout.changed or (name in checkout.tracked and name.endswith(".py")):
            raise CrosspathError(
                f"the model still imports {name} from the working tree, {_SAME_CODE}.",
                "Put that package's parent folder on PYTHONPATH, and add no absolute path to "
                "sys.path.",
            )
    in_copy = _names_under(checkout.copy, files)
    for submodule in checkout.changed.intersection(checkout.submodules):
        if any(name.startswith(f"{submodule}/") for name in in_copy):
            raise CrosspathError(
                f"the submodule {submodule} is different, and only the working tree's "
                f"is at hand, {_SAME_CODE}.",
                "Run the two commits in checkouts of their own, and use `crosspath diff`.",
            )
    # What the other side read from its own copy is accounted for.
    unseen = sorted(checkout.changed.difference(in_copy))
    _refuse_built_extension(checkout, model, unseen)
    # Under --against-python, the other side has packages of its own.
    ours = {Path(folder).resolve() for folder in sys.path}
    packages = [Path(name) for name in model.packages if Path(name).parent.resolve() in ours]
    installs = {site: _local_installs(site) for site in {package.parent for package in packages}}
    for package in packages:
        projects = installs[package.parent].get(package.name, [])
        if source := _changed_source_of(package, projects, checkout, unseen):
            raise CrosspathError(
                f"{source} is different, but the model imports the installed "
                f"{package.stem}, {_SAME_CODE}.",
                "Put that package's parent folder on PYTHONPATH, or install the other commit in "
                "an environment of its own and add --against-python.",
            )


def _refuse_built_extension(checkout: Checkout, model: ModelInfo, changed: list[str]) -> None:
    loaded = [Path(file) for file in model.libraries]
    # Not those of an environment in the tree, or one that the other side built for itself.
    built = _names_under(checkout.root, (f for f in loaded if checkout.moved(str(f)) != str(f)))
    built += (name for name in _names_under(checkout.copy, loaded) if checkout.is_alike(name))
    sources = [n for n in changed if n.endswith(_NATIVE_SUFFIXES) or Path(n).name in _BUILD_FILES]
    if built and sources:
        raise CrosspathError(
            f"{sources[0]} is different, but {built[0]} was built in the working tree, "
            f"{_SAME_CODE}.",
            "Build and run the two commits in checkouts of their own, and use `crosspath diff`.",
        )


def _changed_source_of(
    package: Path, projects: list[Path], checkout: Checkout, changed: list[str]
) -> str | None:
    """A file from which this installed package or module is made."""
    # A project can install a folder under another name, so there any changed code counts.
    for project in _names_under(checkout.root, projects):
        for name in changed:
            if name.endswith((".py", *_NATIVE_SUFFIXES)) and Path(name).is_relative_to(project):
                return name
    # A wheel does not say where it was built, but it has the name and the files of its source.
    for name in changed:
        parts = Path(name).parts
        if package.name in parts:
            source = Path(*parts[: parts.index(package.name) + 1])
            trees = (checkout.root, checkout.copy)
            if any(_shares_a_file(package, tree / source) for tree in trees):
                return name
    return None


def _local_installs(site: Path) -> dict[str, list[Path]]:
    """For each package that pip copied from a folder or a file of this machine, that place."""
    found: dict[str, list[Path]] = {}
    for distribution in importlib.metadata.distributions(path=[str(site)]):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            about = json.loads(distribution.read_text("direct_url.json") or "")
            url = urlsplit(about["url"])
            if url.scheme == "file" and not about.get("dir_info", {}).get("editable"):
                for name in {file.parts[0] for file in distribution.files or ()}:
                    found.setdefault(name, []).append(Path(unquote(url.path)).resolve())
    return found


def _shares_a_file(installed: Path, source: Path) -> bool:
    for file in source.rglob("*.py") if source.is_dir() else [source]:
        twin = installed / file.relative_to(source)
        has_text = file.is_file() and file.stat().st_size
        if has_text and twin.is_file() and filecmp.cmp(file, twin, shallow=False):
            return True
    return False


def _names_under(folder: Path, paths: Iterable[Path]) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder)]
