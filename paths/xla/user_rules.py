"""Rules that a model's file adds. Every worker imports that file, so this one imports no jax."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from crosspath.capture.internals.names import OpOverload, OpOverloadPacket

Function = TypeVar("Function", bound=Callable[..., Any])

# By "library.name", or by "library.name.overload".
USER_RULES: dict[str, Callable[..., Any]] = {}


def jax_rule(op: Any) -> Callable[[Function], Function]:
    """Makes the decorated function the way that the `xla` path computes `op`.

    `op` is what `torch.library.custom_op` returned, an op from `torch.ops`, or "library::name".
    The function gets the op's arguments, with JAX arrays for tensors, and returns arrays. Import
    jax inside it, so that the other paths' workers do not load it.
    """
    name = str(_resolve(op))

    def register(function: Function) -> Function:
        USER_RULES[name] = function
        return function

    return register


def ops_with_user_rules() -> list[OpOverload]:
    found = [_resolve(name.replace(".", "::", 1)) for name in USER_RULES]
    return [overload for op in found for overload in _overloads(op)]


def _overloads(op: Any) -> list[OpOverload]:
    if isinstance(op, OpOverload):
        return [op]
    return [getattr(op, name) for name in op.overloads()]


def _resolve(op: Any) -> Any:
    if isinstance(op, torch.library.CustomOpDef):
        op = op._qualname
    if isinstance(op, OpOverload | OpOverloadPacket):
        return op
    if not isinstance(op, str) or "::" not in op:
        raise TypeError(
            'jax_rule takes a custom op or its name, as in @jax_rule("library::name"), '
            f"and was given {getattr(op, '__name__', op)!r}"
        )
    try:
        return operator.attrgetter(op.replace("::", "."))(torch.ops)
    except AttributeError:
        raise ValueError(f"torch has no op {op!r}; define it before its JAX rule") from None
