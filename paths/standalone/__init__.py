"""Source that is handed to users as it stands, and so needs nothing else of crosspath's."""

import re
from pathlib import Path

_IMPORT = re.compile(r"^from crosspath\.paths\.standalone\.(\w+) import .*\n", re.MULTILINE)


def source(name: str) -> str:
    """One file: what it imports from this folder is written into it."""
    text = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    return _IMPORT.sub(lambda line: body(line[1]) + "\n", text)


def body(name: str) -> str:
    """Without its docstring, and the comments that follow that."""
    return source(name).split('"""', 2)[2].partition("\n\n")[2]
