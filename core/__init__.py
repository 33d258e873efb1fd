"""Run one PyTorch model through four compilers: which is right, which is fastest, and why."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosspath.base.errors import CrosspathError
    from crosspath.base.records import Run
    from crosspath.commands.breaks import breaks
    from crosspath.commands.check.command import check
    from crosspath.commands.diff.command import diff
    from crosspath.commands.doctor import doctor
    from crosspath.commands.export import export
    from crosspath.commands.generate import generate
    from crosspath.commands.kernels import fusion, kernels
    from crosspath.commands.portability.command import portability
    from crosspath.commands.reduce import reduce
    from crosspath.commands.run import compare, run
    from crosspath.commands.shapes import shapes
    from crosspath.commands.survey import survey
    from crosspath.commands.tune.command import tune
    from crosspath.commands.watch.command import watch
    from crosspath.engine.catalog import list_models
    from crosspath.reports import report
    from crosspath.storage.runs import load

__all__ = [
    "CrosspathError",
    "Run",
    "breaks",
    "check",
    "compare",
    "diff",
    "doctor",
    "export",
    "fusion",
    "generate",
    "kernels",
    "list_models",
    "load",
    "portability",
    "reduce",
    "report",
    "run",
    "shapes",
    "survey",
    "tune",
    "watch",
]

# Imported on first use: every worker and every pytest run imports this package.
_HOMES = {
    "CrosspathError": "base.errors",
    "Run": "base.records",
    "compare": "commands.run",
    "doctor": "commands.doctor",
    "list_models": "engine.catalog",
    "load": "storage.runs",
    "report": "reports",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'crosspath' has no attribute {name!r}")
    commands = importlib.import_module("crosspath.commands.registry").all_commands()
    if name in commands:
        return commands[name].function
    return getattr(importlib.import_module(f"crosspath.{_HOMES[name]}"), name)
