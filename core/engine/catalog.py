"""What source files declare, read without importing them so that torch stays unloaded."""

import ast
import contextlib
import importlib.util
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from crosspath.base.frames import package_folder


@dataclass(frozen=True)
class ReferenceBlock:
    """A reference block, or a preset of one. A size of None is derived from the others."""

    name: str
    module: str
    summary: str
    sizes: dict[str, int | None]
    preset_of: str | None = None


@cache
def blocks() -> dict[str, ReferenceBlock]:
    found: dict[str, ReferenceBlock] = {}
    for file in sorted(package_folder("crosspath.models").glob("*.py"), key=lambda file: file.stem):
        declared = Declarations(file.read_bytes())
        build = declared.function("build")
        if build is None:
            continue
        name, module = file.stem.replace("_", "-"), f"crosspath.models.{file.stem}"
        sizes = {
            argument.arg: ast.literal_eval(default)
            for argument, default in zip(build.args.args, build.args.defaults, strict=True)
        }
        found[name] = ReferenceBlock(name, module, declared.summary, sizes)
        for preset, values in declared.literal("PRESETS", {}).items():
            found[preset] = ReferenceBlock(preset, module, declared.summary, sizes | values, name)
    return found


def list_models() -> list[ReferenceBlock]:
    """The reference blocks, each followed by its presets."""
    return list(blocks().values())


class Declarations:
    def __init__(self, source: bytes) -> None:
        self._tree = ast.parse(source)

    @classmethod
    def of(cls, module: str) -> "Declarations":
        """Empty if it has no source that parses; importing it will then say why."""
        parts = module.split(".")
        # In an editable install our folders lie side by side, and their packages import nothing.
        start = 2 if parts[0] == "crosspath" else 1
        found = importlib.util.find_spec(".".join(parts[:start])) if module else None
        for part in parts[start:]:
            folders = found.submodule_search_locations if found else None
            found = PathFinder.find_spec(part, folders) if folders else None
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if found and found.origin:
                return cls(Path(found.origin).read_bytes())
        return cls(b"")

    @property
    def summary(self) -> str:
        return (ast.get_docstring(self._tree) or "").partition("\n")[0]

    def function(self, name: str) -> ast.FunctionDef | None:
        functions = (node for node in self._tree.body if isinstance(node, ast.FunctionDef))
        return next((node for node in functions if node.name == name), None)

    def literal(self, name: str, default: Any) -> Any:
        for node in self._tree.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return ast.literal_eval(node.value)
        return default
