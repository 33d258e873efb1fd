"""Torch builds these tables anew for each export. The suite never changes what is in them."""

import contextlib
import functools
import typing

from torch import _ops
from torch._export import utils
from torch.onnx._internal.exporter import _registration, _schemas

for owner, name in (
    (utils, "_materialize_cpp_cia_ops"),
    (_registration.onnxscript_apis, "get_torchlib_ops"),
    (_schemas, "op_signature_from_function"),
):
    with contextlib.suppress(AttributeError):  # in another release, the suite is only slower
        setattr(owner, name, functools.cache(getattr(owner, name)))
# Each decomposition evaluates annotations, and only typing's `Callable` remembers them.
_ops.Callable = typing.Callable
del __file__  # or it would count as one of each model's source files
