"""Numbers that a model takes from its data with `.item()`. In JAX they are arrays with no axes."""

from typing import Any

import jax.numpy as jnp
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from crosspath.capture.internals.names import tree_leaves
from crosspath.paths.xla.table import CannotLower

_KINDS = {torch.SymInt: jnp.int64, torch.SymFloat: jnp.float64, torch.SymBool: jnp.bool}


def is_from_data(node: fx.Node) -> bool:
    # Export can tell some answers, as that a truth value is at most 1, and still keeps the node.
    # So the numbers that a node is made from count too.
    waiting, seen = [node], set[fx.Node]()
    while waiting:
        each = waiting.pop()
        example: Any = each.meta.get("val")
        if each not in seen and type(example) in _KINDS:
            if free_unbacked_symbols(example):
                return True
            seen.add(each)
            waiting += each.all_input_nodes
    return False


def shaped_by_data(node: fx.Node) -> bool:
    examples = (
        each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)
    )
    return any(free_unbacked_symbols(example.shape) for example in examples)


def is_a_check(node: fx.Node) -> bool:
    return str(node.target).startswith(("aten._assert_scalar", "aten.sym_constrain_range"))


def computed(node: fx.Node, args: Any) -> Any:
    """From `.item()` itself, or from Python's arithmetic on such numbers."""
    if node.target in (torch.ops.aten._local_scalar_dense.default, torch.sym_float):
        number = args[0]
    elif node.target is torch.sym_ite:
        number = jnp.where(*args)
    elif callable(node.target) and node.target.__module__ == "_operator":
        number = node.target(*args)
    else:
        raise CannotLower("a number that comes from the data")
    return jnp.asarray(number).reshape(()).astype(_KINDS[type(node.meta["val"])])
