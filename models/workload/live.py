"""A module that is alive in the caller's process, sent to workers by cloudpickle."""

import contextlib
import copy
import marshal
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from crosspath.base.errors import CrosspathError, describe
from crosspath.base.frames import is_model_code
from crosspath.capture.internals.names import loaded_dynamo_config
from crosspath.models.workload.function import Function, as_module, free_inputs
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.user_code import as_inputs, is_callable_model, unpack_calls
from crosspath.models.workload.workload import Workload
from crosspath.records.case import ModelSpec, refuse_unknown_params


def live_workload(
    module: Any, args: Any, kwargs: Mapping[str, Any] | None, calls: Any = None
) -> Workload:
    if not is_callable_model(module):
        raise CrosspathError(
            f"the model is a {type(module).__name__}, not an nn.Module or a function.",
            "For a model's name, use crosspath.run.",
        )
    inputs = as_inputs(args, kwargs or {})
    if inputs is None:
        raise CrosspathError(
            f"args is a {type(args).__name__} and kwargs a {type(kwargs).__name__}.",
            "Give args as a tuple such as (x,), and kwargs as a dict.",
        )
    if calls is None:
        return Workload(*as_module(module, inputs))
    listed = unpack_calls(calls, type(module).__name__)
    if not listed:
        raise CrosspathError("calls is empty.", "Give a list of args, or of (args, kwargs).")
    model, first = as_module(module, listed[0])
    return Workload(model, first, listed if model is module else [*map(free_inputs, listed)])


def device_of(workload: Workload) -> str:
    held = [*workload.module.parameters(), *workload.module.buffers(), *workload.inputs.tensors()]
    return next((str(tensor.device) for tensor in held if tensor.device.type != "cpu"), "cpu")


@contextlib.contextmanager
def pickled_spec(workload: Workload, params: Mapping[str, Any]) -> Iterator[ModelSpec]:
    module = workload.module
    name = module.label if isinstance(module, Function) else type(module).__name__
    refuse_unknown_params(params, [], [name])
    detached = copy.copy(workload)
    detached.inputs, detached.calls = map_tensors(
        (workload.inputs, workload.calls), lambda t: t.detach() if t.grad_fn else t
    )
    # Where /proc lets workers open it, the file has no name, and so cannot outlive a kill.
    nameless = sys.platform == "linux"
    opener: Any = tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile
    with opener(prefix="crosspath-") as file:
        try:
            with by_value_if_not_importable():
                Pickler(file).dump((detached, dynamo_settings()))
            file.flush()
        except Exception as error:
            raise CrosspathError(
                f"{name} cannot be sent to a worker process: {describe(error)}",
                "Drop what cannot be pickled, or put a build() function in a file and pass that "
                "file to crosspath.run.",
            ) from error
        source = f"/proc/{os.getpid()}/fd/{file.fileno()}" if nameless else file.name
        yield ModelSpec(name, "live", source, import_path=tuple(sys.path))


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would drop the file's name, which reports need to point at a line.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dynamo_settings() -> dict[str, Any]:
    """Dynamo's switches and limits as the caller has set them, for the workers to follow."""
    config = loaded_dynamo_config()
    settings = config.get_config_copy() if config else {}
    silent_fallbacks = ("disable", "suppress_errors")
    return {k: v for k, v in settings.items() if isinstance(v, int) and k not in silent_fallbacks}


@contextlib.contextmanager
def by_value_if_not_importable() -> Iterator[None]:
    """A file that was loaded by its path, as pytest can load tests, has no name to import."""
    already = cloudpickle.list_registry_pickle_by_value()
    strays = [
        module
        for name, module in list(sys.modules.items())
        if name not in already and _is_stray(name, module)
    ]
    for module in strays:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in strays:
            cloudpickle.unregister_pickle_by_value(module)


def _is_stray(name: str, module: Any) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    if not isinstance(file, str) or name != module.__name__ or name == "__main__":
        return False
    if "-packages/" in file or not is_model_code(file):
        return False
    package = name.partition(".")[0]
    return not any(finder.find_spec(package, None) for finder in sys.meta_path)
