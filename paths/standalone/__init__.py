"""Source that is handed to users as it stands, and so needs nothing else of crosspath's."""

import re
from pathlib import Path

from crosspath.paths.standalone.exported_model import ExportedModel

__all__ = ["ExportedModel"]

_IMPORT = re.compile(
    r"^from crosspath\.paths\.standalone(?:\.(\w+))? import (\([^)]*\)|.*)\n", re.MULTILINE
)


def file_of(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.py")


def source(file: Path) -> str:
    """One file: what it imports from this folder is written into it."""
    text = file.read_text(encoding="utf-8")
    return _IMPORT.sub(lambda line: body(line[1] or "exported_model") + "\n", text)


def body(name: str) -> str:
    """Without its docstring, and the comments that follow that."""
    return source(file_of(name)).split('"""', 2)[2].partition("\n\n")[2]


def helper(name: str) -> str:
    """For lines that have imported torch already."""
    lines = body(name).splitlines(keepends=True)
    return "".join(line for line in lines if line.strip() not in ("", "import torch"))
