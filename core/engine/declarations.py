"""What a source file declares, read without importing it."""

import ast
from pathlib import Path
from typing import Any


class Declarations:
    def __init__(self, file: Path) -> None:
        self._tree = ast.parse(file.read_bytes())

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
