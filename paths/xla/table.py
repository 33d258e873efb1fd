"""The table of rules: one for each ATen op, written as the op's signature in JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import torch

from crosspath.capture.internals.names import OpOverload
from crosspath.paths.xla.arrays import jax_dtype
from crosspath.paths.xla.user_rules import USER_RULES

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
    # Whether the rule's first parameter is the `OpContext`.
    takes_op: bool
    from_user: bool = False


@dataclass(frozen=True)
class OpContext:
    """What a rule may need besides its operands."""

    node: torch.fx.Node
    on_gpu: bool
    random_key: Callable[[], Array]
    # Says something in the row about how the op was lowered.
    remark: Callable[[str], None]
    # An example's shape, in JAX's terms: a size that is left open is a symbol.
    shape_of: Callable[[torch.Tensor], tuple[int, ...]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_of(self._first)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """For an op with several results, the shape of each."""
        return [self.shape_of(example) for example in self.node.meta["val"]]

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
    """Registers a rule for `aten.NAME`: every overload of it, unless the name gives one.

    An op of another library is named `LIBRARY::NAME`.
    """
    keys = [name.replace("::", ".") if "::" in name else f"aten.{name}" for name in names]

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(keys, Rule(function, casting, takes_op)))
        return function

    return register


def find_rule(target: Any) -> Rule | None:
    if not isinstance(target, OpOverload):
        return None
    names = str(target), str(target.overloadpacket)
    if function := USER_RULES.get(names[0]) or USER_RULES.get(names[1]):
        return Rule(function, "as_is", takes_op=False, from_user=True)
    return RULES.get(names[0]) or RULES.get(names[1])


def compute_dtype(dtype: Any) -> Any:
    is_low_precision = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.float32 if is_low_precision else dtype


def upcast(x: Array) -> Array:
    return x.astype(compute_dtype(x.dtype))


def extremes(dtype: Any) -> tuple[Any, Any]:
    """The lowest and the highest value of a dtype."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (-jnp.inf, jnp.inf) if jnp.issubdtype(dtype, jnp.floating) else (False, True)
