"""Which function answers which request."""

import gc
import importlib
import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from crosspath.runtime.protocol import Request

Handler = TypeVar("Handler", bound=Callable[[Any, Any], Any])
_HANDLERS: dict[type, Callable[[Any, Any], Any]] = {}


def handles(handler: Handler) -> Handler:
    """Its arguments are what the worker opened, and `request`, whose annotation says which.

    The handler of an `Open` request is given the stage listener first, and returns what it opened.
    """
    _HANDLERS[typing.get_type_hints(handler)["request"]] = handler
    return handler


def handler_of(request: Request[Any]) -> Callable[[Any, Any], Any]:
    module = type(request).__module__.replace(".runtime.requests.", ".worker.")
    if module not in sys.modules:
        importing(lambda: importlib.import_module(module))
    return _HANDLERS[type(request)]


def importing(load: Callable[[], Any]) -> Any:
    """Importing a compiler makes a million lasting objects; scanning them finds nothing."""
    gc.disable()
    try:
        return load()
    finally:
        gc.freeze()
        gc.enable()
