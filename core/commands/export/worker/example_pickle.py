"""The model and its calls in one file, from which check.py tests `torch.compile`'s settings."""

import contextlib
import copy
import sys
from collections.abc import Callable
from importlib.metadata import packages_distributions
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from crosspath.base.frames import is_model_code
from crosspath.models.workload.module_state import read_slot
from crosspath.models.workload.pickling import KeptPickler
from crosspath.models.workload.tree import leaves, tensors
from crosspath.models.workload.workload import Inputs, Workload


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
    # `run` is pickled with all that it names, so it keeps to plain values and small functions.
    module, effects, given = workload.module, workload.effects, [(c.args, c.kwargs) for c in calls]
    changed = {f"input {workload.input_names(calls[0])[at]}": at for at in effects.inputs}
    state = effects.state

    def run(fast: Callable[..., Any], index: int) -> dict[str, Any]:
        args, kwargs = inputs = copy.deepcopy(given[index])
        seen = dict(leaves(fast(*args, **kwargs), "output"))
        seen |= {name: tensors(inputs)[at] for name, at in changed.items()}
        for slot in state:
            seen |= leaves(read_slot(module, slot), f"self.{slot}")
        found = {port: torch.as_tensor(seen[name]).detach().cpu() for name, port in names.items()}
        return {
            k: (x.float() if x.dtype == torch.bfloat16 else x).numpy() for k, x in found.items()
        }

    with contextlib.ExitStack() as stack, file.open("wb") as stream:
        pickler = KeptPickler(stream)
        for own in own_modules().values():
            # Dynamo imports the module that a function's globals name, so they name none.
            pickler.globals_ref[id(vars(own))] = {"__doc__": None}
            cloudpickle.register_pickle_by_value(own)
            stack.callback(cloudpickle.unregister_pickle_by_value, own)
        pickler.dump((module, run))
