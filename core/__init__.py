"""Run one PyTorch model through four compilers: which is right, which is fastest, and why."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosspath.base.errors import CrosspathError
    from crosspath.commands.breaks.command import breaks
    from crosspath.commands.check.command import check
    from crosspath.commands.diff.command import diff
    from crosspath.commands.doctor.command import doctor
    from crosspath.commands.export.command import export
    from crosspath.commands.generate.command import generate
    from crosspath.commands.kernels.command import fusion, kernels
    from crosspath.commands.portability.command import portability
    from crosspath.commands.reduce.command import reduce
    from crosspath.commands.run.command import compare, run
    from crosspath.commands.shapes.command import shapes
    from crosspath.commands.survey import survey
    from crosspath.commands.tune.command import tune
    from crosspath.commands.watch.command import watch
    from crosspath.engine.catalog import list_models
    from crosspath.records.run import Run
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
    "Run": "records.run",
    "compare": "commands.run.command",
    "doctor": "commands.doctor.command",
    "list_models": "engine.catalog",
    "load": "storage.runs",
    "report": "reports",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'crosspath' has no attribute {name!r}")
    if name in _HOMES:
        return resolve_name(f"crosspath.{_HOMES[name]}:{name}")
    return resolve_name("crosspath.commands:function_of")(name)
