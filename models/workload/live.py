"""A module that is alive in the caller's process, sent to workers by cloudpickle."""

import contextlib
import copy
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
from torch import nn

from crosspath.errors import CrosspathError, describe
from crosspath.models.workload.recipe import Recipe, refuse_unknown_params
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.user_code import as_inputs
from crosspath.models.workload.workload import Workload


def live_workload(module: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Workload:
    if not isinstance(module, nn.Module):
        raise CrosspathError(
            f"the model is a {type(module).__name__}, not an nn.Module.",
            "Wrap a function in a module; for a model's name, use crosspath.run.",
        )
    inputs = as_inputs(args, kwargs or {})
    if inputs is None:
        raise CrosspathError(
            f"args is a {type(args).__name__} and kwargs a {type(kwargs).__name__}.",
            "Give args as a tuple such as (x,), and kwargs as a dict.",
        )
    return Workload(module, inputs)


def device_of(workload: Workload) -> str:
    held = [*workload.module.parameters(), *workload.module.buffers(), *workload.inputs.tensors()]
    return next((str(tensor.device) for tensor in held if tensor.device.type != "cpu"), "cpu")


@contextlib.contextmanager
def shipped(workload: Workload, params: Mapping[str, Any]) -> Iterator[Recipe]:
    name = type(workload.module).__name__
    refuse_unknown_params(params, [], [name])
    detached = copy.copy(workload)
    detached.inputs = map_tensors(workload.inputs, lambda t: t.detach() if t.grad_fn else t)
    # Where /proc lets workers open it, the file has no name, and so cannot outlive a kill.
    nameless = sys.platform == "linux"
    opener: Any = tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile
    with opener(prefix="crosspath-") as file:
        try:
            cloudpickle.dump(detached, file)
            file.flush()
        except Exception as error:
            raise CrosspathError(
                f"{name} cannot be sent to a worker process: {describe(error)}",
                "Drop what cannot be pickled, or put a build() function in a file and pass that "
                "file to crosspath.run.",
            ) from error
        source = f"/proc/{os.getpid()}/fd/{file.fileno()}" if nameless else file.name
        yield Recipe(name, "live", source, import_path=tuple(sys.path))
