"""Imports the user's function, and checks what it returns."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from crosspath.base.errors import CrosspathError, suggest
from crosspath.models.workload.function import as_module
from crosspath.models.workload.workload import Inputs
from crosspath.records.case import ModelSpec, refuse_unknown_params

_CONTRACT = "it must return (module, args) or (module, args, kwargs)"


def import_source(spec: ModelSpec) -> ModuleType:
    sys.argv = [spec.source]  # a script that parses its arguments must not see the worker's
    if spec.kind == "file":
        return _import_file(Path(spec.source))
    try:
        return importlib.import_module(spec.source)
    except ModuleNotFoundError as error:
        if not f"{spec.source}.".startswith(f"{error.name}."):
            raise
        raise CrosspathError(
            f"there is no module {error.name!r} to import for {spec.name}.",
            "Run from the folder that holds the package, or install it.",
        ) from error


def find_function(source: ModuleType, spec: ModelSpec) -> Callable[..., Any]:
    function = getattr(source, spec.function, None)
    if callable(function):
        return function
    label = spec.name.removesuffix(f":{spec.function}")
    defined = [
        name
        for name, value in vars(source).items()
        if inspect.isfunction(value) and value.__module__ == source.__name__
    ]
    cause = f"{label} has no function {spec.function!r}.{suggest(spec.function, defined)}"
    if not defined:
        raise CrosspathError(cause, f"Define {spec.function}() there; {_CONTRACT}.")
    raise CrosspathError(
        f"{cause} It defines: {', '.join(defined)}.",
        f"Name one as {label}:{defined[0]}; {_CONTRACT}.",
    )


def accepted_params(function: Callable[..., Any], spec: ModelSpec) -> dict[str, Any]:
    """The spec's params, less those that are optional and that the function does not take."""
    keys = _keys(function, spec)
    return {k: v for k, v in spec.params.items() if k in keys or k not in spec.optional}


def require_params(function: Callable[..., Any], spec: ModelSpec) -> None:
    refuse_unknown_params(spec.params, _keys(function, spec), [spec.name])
    for name, parameter in inspect.signature(function).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and name not in spec.params:
            raise CrosspathError(
                f"{spec.name}: {spec.function}() needs a value for {name!r}.",
                f"Pass --set {name}=VALUE.",
            )


def _keys(function: Callable[..., Any], spec: ModelSpec) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    keys = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return [*keys, *spec.params] if any(p.kind == p.VAR_KEYWORD for p in parameters) else keys


def unpack_built(built: Any, spec: ModelSpec) -> tuple[nn.Module, Inputs]:
    if isinstance(built, tuple | list) and len(built) in (2, 3):
        module, args, kwargs = built[0], built[1], built[2] if len(built) == 3 else {}
        if is_callable_model(module) and (inputs := as_inputs(args, kwargs)):
            return as_module(module, inputs)
    raise CrosspathError(
        f"{spec.name}: {spec.function}() returned {_shape_of(built)}, but {_CONTRACT}.",
        "The module is an nn.Module or a function, args a tuple such as (x,), and kwargs a dict.",
    )


def is_callable_model(model: Any) -> bool:
    """A class is callable too, but is surely a module that was not made."""
    return callable(model) and not inspect.isclass(model)


def as_inputs(args: Any, kwargs: Any) -> Inputs | None:
    args = (args,) if isinstance(args, Tensor) else args
    if isinstance(args, tuple | list) and hasattr(kwargs, "keys"):
        return Inputs(tuple(args), dict(kwargs))
    return None


def unpack_calls(calls: Any, name: str) -> list[Inputs]:
    unpacked = []
    listed: Any = calls if hasattr(calls, "__iter__") and not isinstance(calls, Tensor) else [None]
    for call in listed:
        is_pair = isinstance(call, tuple | list) and len(call) == 2
        has_kwargs = is_pair and isinstance(call[0], tuple | list) and hasattr(call[1], "keys")
        inputs = as_inputs(*call) if has_kwargs else as_inputs(call, {})
        if inputs is None:
            raise CrosspathError(
                f"{name}: calls() gave {_shape_of(call)} where a call belongs.",
                "It must return a list in which each item is args or (args, kwargs).",
            )
        unpacked.append(inputs)
    return unpacked


def _shape_of(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value[:6])})"
    return "None" if value is None else f"a {type(value).__name__}"


def _import_file(file: Path) -> ModuleType:
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if len(parts) > 1 and file.stem.isidentifier() and not _is_taken(parts[0], root):
        sys.path.remove(str(file.parent))  # in a package, relative imports have to work
        sys.path[:0] = [str(root)]
        sys.path.append(str(file.parent))
        return importlib.import_module(".".join(parts))
    usable = file.stem.isidentifier() and not _is_taken(file.stem, file.parent)
    name = file.stem if usable else "crosspath_user_model"
    if usable and name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_taken(name: str, folder: Path) -> bool:
    """Whether a module from elsewhere is loaded under this name, as with a file `random.py`."""
    if name not in sys.modules:
        return False
    return not Path(getattr(sys.modules[name], "__file__", None) or "/").is_relative_to(folder)
