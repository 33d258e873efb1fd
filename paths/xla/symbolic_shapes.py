"""The lowering of a graph whose sizes are symbols, for `jax.export`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import fx
from torch.export import ExportedProgram

from crosspath.paths.contract import Unsupported
from crosspath.paths.xla import numbers
from crosspath.paths.xla.arrays import jax_dtype
from crosspath.paths.xla.lowering import Lowering
from crosspath.paths.xla.table import Array

aten = torch.ops.aten
# By the name of the class of sympy's, or of torch's, that stands for it.
_ARITHMETIC: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: base**power,
    "FloorDiv": lambda above, below: above // below,
    "Mod": lambda above, below: above % below,
    "PythonMod": lambda above, below: above % below,
    "Max": jax.core.max_dim,
    "Min": jax.core.min_dim,
    "ToFloat": lambda size: jnp.asarray(size, jnp.float64),
    "FloatTrueDiv": lambda above, below: jnp.divide(above, below),
    "IntTrueDiv": lambda above, below: jnp.divide(jnp.asarray(above), jnp.asarray(below)),
    "FloatPow": lambda base, power: jnp.power(base, power),
    "OpaqueUnaryFn_sqrt": jnp.sqrt,
}


class SymbolicLowering(Lowering):
    def __init__(self, program: ExportedProgram, on_gpu: bool) -> None:
        super().__init__(program, on_gpu)
        attention = aten.scaled_dot_product_attention.default
        for node in self.program.graph.find_nodes(op="call_function", target=attention):
            keys, values = (each.meta["val"].shape[-2] for each in node.args[1:3])
            bool(keys == values)  # export does not ask, and asking makes the two one symbol
        ranges = {s: r for s, r in self.program.range_constraints.items() if s.is_Symbol}
        limits = [f"{s} <= {r.upper}" for s, r in ranges.items() if r.upper < 2**31]
        self._scope = jax.export.SymbolicScope(limits)

    def input_forms(self) -> list[jax.ShapeDtypeStruct]:
        by_name = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        given = (by_name[str(n)].meta["val"] for n in self.program.graph_signature.user_inputs)
        return [jax.ShapeDtypeStruct(self.shape_of(x), jax_dtype(x.dtype)) for x in given]

    def shape_of(self, example: Any) -> tuple[Any, ...]:
        return tuple(
            self._value(size.node.expr) if isinstance(size, torch.SymInt) else size
            for size in example.shape
        )

    def _value(self, expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            return jax.export.symbolic_shape(expression.name, scope=self._scope)[0]
        if (function := _ARITHMETIC.get(type(expression).__name__)) is None:
            raise Unsupported(f"jax.export cannot keep the size {expression} open")
        return function(*map(self._value, expression.args))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        example: Any = node.meta.get("val")
        if numbers.is_from_data(node):
            return super()._call(node, args, kwargs)
        if isinstance(example, torch.SymBool | bool):
            return None
        if isinstance(example, torch.SymInt | torch.SymFloat):
            return self._value(example.node.expr)
        if isinstance(example, int | float):
            return example
        # The rules for these two work their sizes out with Python's own integers.
        if node.target is aten.slice.Tensor:
            return _slice(self.shape_of(example), *args, **kwargs)
        if node.target is aten.arange.start_step:
            start, _, step = (*args, 1)[:3]
            steps = jnp.arange(self.shape_of(example)[0])
            return (steps * step + start).astype(jax_dtype(example.dtype))
        return super()._call(node, args, kwargs)


def _slice(
    shape: Sequence[Any], x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    count, dim, start = shape[dim], dim % x.ndim, 0 if start is None else start
    if count == x.shape[dim]:
        return x
    try:
        first = start if start >= 0 else jax.core.max_dim(x.shape[dim] + start, 0)
        if step == 1:
            return jax.lax.slice_in_dim(x, first, first + count, 1, dim)
    except (jax.core.InconclusiveDimensionOperation, TypeError):  # JAX cannot prove that it fits
        start = jnp.asarray(start)
        first = jnp.where(start < 0, jnp.maximum(start + x.shape[dim], 0), start)
    return jnp.take(x, jnp.arange(count) * step + first, dim)
