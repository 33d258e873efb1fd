"""Run one PyTorch model through four compilers: which is right, which is fastest, and why."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosspath.api import (
        breaks,
        check,
        compare,
        fusion,
        kernels,
        portability,
        run,
        shapes,
        survey,
    )
    from crosspath.differences import diff
    from crosspath.doctor_checks import doctor
    from crosspath.errors import CrosspathError
    from crosspath.models.workload.catalog import list_models
    from crosspath.records import Run
    from crosspath.reports import report
    from crosspath.store import load

__all__ = [
    "CrosspathError",
    "Run",
    "breaks",
    "check",
    "compare",
    "diff",
    "doctor",
    "fusion",
    "kernels",
    "list_models",
    "load",
    "portability",
    "report",
    "run",
    "shapes",
    "survey",
]

# Imported on first use: every worker and every pytest run imports this package.
_HOMES = {
    "CrosspathError": "errors",
    "Run": "records",
    "diff": "differences",
    "doctor": "doctor_checks",
    "list_models": "models.workload.catalog",
    "load": "store",
    "report": "reports",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'crosspath' has no attribute {name!r}")
    return getattr(importlib.import_module(f"crosspath.{_HOMES.get(name, 'api')}"), name)
