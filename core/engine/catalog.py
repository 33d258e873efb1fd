"""The reference blocks, found by reading their source so that torch stays unloaded."""

import ast
from dataclasses import dataclass
from functools import cache

from crosspath.base.frames import package_folder
from crosspath.engine.declarations import Declarations


@dataclass(frozen=True)
class Block:
    """A reference block, or a preset of one. A size of None is derived from the others."""

    name: str
    module: str
    summary: str
    sizes: dict[str, int | None]
    preset_of: str | None = None


@cache
def blocks() -> dict[str, Block]:
    found: dict[str, Block] = {}
    for file in sorted(package_folder("crosspath.models").glob("*.py"), key=lambda file: file.stem):
        declared = Declarations(file)
        build = declared.function("build")
        if build is None:
            continue
        name, module = file.stem.replace("_", "-"), f"crosspath.models.{file.stem}"
        sizes = {
            argument.arg: ast.literal_eval(default)
            for argument, default in zip(build.args.args, build.args.defaults, strict=True)
        }
        found[name] = Block(name, module, declared.summary, sizes)
        for preset, values in declared.literal("PRESETS", {}).items():
            found[preset] = Block(preset, module, declared.summary, sizes | values, name)
    return found


def list_models() -> list[Block]:
    """The reference blocks, each followed by its presets."""
    return list(blocks().values())
