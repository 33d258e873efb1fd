"""The model and its calls in one file, from which check.py tests `torch.compile`'s settings."""

import contextlib
import sys
from collections.abc import Callable
from importlib.metadata import packages_distributions
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from crosspath.base.frames import is_model_code
from crosspath.models.workload.workload import Inputs, Workload, to_outcome


def own_modules() -> dict[str, ModuleType]:
    """Ours and the user's: those that another machine would not have installed."""
    installed = packages_distributions()

    def is_own(name: str, module: Any) -> bool:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or name != module.__name__ or name == "__main__":
            return False
        package = name.partition(".")[0]
        is_users = package not in installed and "-packages/" not in file and is_model_code(file)
        return package == "crosspath" or is_users

    return {name: module for name, module in list(sys.modules.items()) if is_own(name, module)}


def write(workload: Workload, calls: list[Inputs], names: dict[str, str], file: Path) -> None:
    def run(fast: Callable[..., Any], index: int) -> dict[str, Any]:
        inputs = calls[index].fresh()
        outcome: Any = to_outcome(workload.observe(fast(*inputs.args, **inputs.kwargs), inputs))
        found = {port: outcome[name] for name, port in names.items()}
        return {
            k: (x.float() if x.dtype == torch.bfloat16 else x).numpy() for k, x in found.items()
        }

    with contextlib.ExitStack() as stack, file.open("wb") as stream:
        for module in own_modules().values():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        cloudpickle.dump((workload.module, run), stream)
