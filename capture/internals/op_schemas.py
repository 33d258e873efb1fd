"""What an op's schema says of a call to it, for modes that watch eager or a compiled call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from crosspath.capture.internals.names import TorchDispatchMode, tree_leaves

# These wrap a random op that a backward pass runs again. By name, which argument that op is.
_WRAPS_AN_OP = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}


class OpMode(TorchDispatchMode):
    """Has `run_op` run each ATen op, those that compiled code calls among them."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would run everything in eager while this mode is on

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (place := _WRAPS_AN_OP.get(func.__name__)) is None:
            return self.run_op(func, args, kwargs or {})
        return func(*args[:place], self._routed(args[place]), *args[place + 1 :], **(kwargs or {}))

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _routed(self, op: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run_op(op, args, kwargs)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in _arguments(op)]


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = dict(zip(argument_names(op), args, strict=False)) | kwargs
    written = [
        given.get(each.name)
        for each in _arguments(op)
        # Batch norm's schema does not say that it writes to its statistics.
        if (each.alias_info and each.alias_info.is_write)
        or (each.name.startswith("running_") and "backward" not in op.__name__)
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]


def _arguments(op: Any) -> list[Any]:
    return op._schema.arguments if hasattr(op, "_schema") else []
