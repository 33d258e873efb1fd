"""The table of rules: one for each ATen op, written as the op's signature in JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import torch

from crosspath.paths.xla.arrays import jax_dtype

Array = jax.Array
Function = TypeVar("Function", bound=Callable[..., Any])
# How tensor operands are cast before a rule sees them. Results always get torch's dtype.
#   "as_is"    not at all
#   "result"   to the result's dtype
#   "compute"  the same, but float32 for half types, in which torch does its arithmetic too
#   "common"   to the dtype that torch would compare them in
Casting = Literal["as_is", "result", "compute", "common"]


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    casting: Casting
    # Whether the rule's first parameter is the `Op`.
    takes_op: bool


@dataclass(frozen=True)
class Op:
    """What a rule may need besides its operands."""

    node: torch.fx.Node
    on_gpu: bool
    random_key: Callable[[], Array]
    # Says something in the row about how the op was lowered.
    remark: Callable[[str], None]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._first.shape)

    @property
    def dtype(self) -> Any:
        return jax_dtype(self._first.dtype)

    @property
    def operands(self) -> Any:
        """The arguments as export saw them: fake tensors, with torch's strides."""
        return torch.fx.node.map_arg(self.node.args, lambda operand: operand.meta["val"])

    @property
    def used_results(self) -> list[Any]:
        """For an op with several results, the positions of those that the graph goes on to use."""
        return [user.args[1] for user in self.node.users if user.users]

    @property
    def _first(self) -> Any:
        example = self.node.meta["val"]
        return example[0] if isinstance(example, tuple | list) else example


class CannotLower(Exception):
    """The op has a rule, but not for these arguments. The text names them."""


RULES: dict[str, Rule] = {}


def rule(
    *names: str, casting: Casting = "as_is", takes_op: bool = False
) -> Callable[[Function], Function]:
    """Registers a rule for `aten.NAME`: every overload of it, unless the name gives one."""

    def register(function: Function) -> Function:
        RULES.update({f"aten.{name}": Rule(function, casting, takes_op) for name in names})
        return function

    return register


def find_rule(target: Any) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    return RULES.get(str(target)) or RULES.get(str(target.overloadpacket))


def compute_dtype(dtype: Any) -> Any:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.float32 if is_narrow else dtype


def widened(x: Array) -> Array:
    return x.astype(compute_dtype(x.dtype))
