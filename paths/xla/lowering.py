"""Turns an exported program into a JAX function, by interpreting its graph over the rule table."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from crosspath.base.errors import PathError, first_line
from crosspath.capture.internals.fx_ops import all_nodes
from crosspath.capture.internals.names import OperatorBase
from crosspath.paths.contract import Unsupported
from crosspath.paths.export.flatten import Signature, list_ops, source_of
from crosspath.paths.xla import numbers, rules
from crosspath.paths.xla.arrays import jax_dtype
from crosspath.paths.xla.table import Array, CannotLower, OpContext, Rule, compute_dtype, find_rule
from crosspath.paths.xla.user_rules import ops_with_user_rules

_COND = torch.ops.higher_order.cond


class Lowering:
    """`lowering(weights, inputs, key)` is the model, as a function that JAX can trace."""

    def __init__(self, program: ExportedProgram, on_gpu: bool) -> None:
        table = torch.export.default_decompositions()
        for op in (*rules.KEPT_WHOLE, *ops_with_user_rules()):
            if op in table:
                table.pop(op)
        self.program = program = program.run_decompositions(table)
        self._on_gpu = on_gpu
        self.remarks: dict[str, None] = {}
        nodes = [node for node in all_nodes(program.graph_module) if node.op == "call_function"]
        _refuse_what_has_no_rule(nodes)
        self.draws_random = any(map(_draws_random, nodes))
        held = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        self.weights = [
            held[s.target] for s in specs if s.kind != InputKind.USER_INPUT and s.target
        ]

    def __call__(
        self, weights: Sequence[Array], inputs: Sequence[Array], key: Array | None
    ) -> list[Array]:
        self._key, self._draws = key, 0
        signature = self.program.graph_signature
        sources = {True: iter(inputs), False: iter(weights)}
        arguments = [next(sources[s.kind == InputKind.USER_INPUT]) for s in signature.input_specs]
        results = self._evaluate(self.program.graph_module, arguments)
        kinds = [spec.kind for spec in signature.output_specs]
        return [r for r, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]

    def shape_of(self, example: torch.Tensor) -> tuple[Any, ...]:
        return tuple(example.shape)

    def _evaluate(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        remaining = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = module.get_submodule(str(node.target))
            elif node.op == "output":
                values[node] = args[0]
            else:
                with jax.named_scope(node.name):
                    values[node] = self._call(node, args, kwargs)
        return values[module.graph.output_node()]

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is _COND:
            condition, if_true, if_false, operands = args
            return jax.lax.cond(
                jax.numpy.reshape(condition, ()),
                self._branch(if_true),
                self._branch(if_false),
                *operands,
            )
        if numbers.is_a_check(node):
            return None
        try:
            if numbers.is_from_data(node):
                return numbers.computed(node, args)
            return self._by_rule(node, args, kwargs)
        except (CannotLower, PathError) as error:
            if any(map(numbers.is_from_data, node.all_input_nodes)):
                needs = f"XLA needs the numbers for {_named(node)} not to depend on data"
                raise Unsupported(needs) from error
            if isinstance(error, PathError):
                raise
            raise Unsupported(f"our JAX rule for {_named(node)} does not cover {error}") from error

    def _by_rule(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        rule, example = find_rule(node.target), node.meta.get("val")
        assert rule
        op = OpContext(node, self._on_gpu, self._next_key, self.remarks.setdefault, self.shape_of)
        whose = "your" if rule.from_user else "our"
        if rule.from_user:
            op.remark(f"uses your JAX rule for {node.target}")
        try:
            args = _cast_operands(rule, op, args)
            result = rule.function(*([op] if rule.takes_op else []), *args, **kwargs)
            return _conform(result, example, self.shape_of)
        except CannotLower:
            raise
        except Exception as error:
            raise PathError(
                f"{whose} JAX rule for {_named(node)} raised: {first_line(error)}"
            ) from error

    def _branch(self, module: fx.GraphModule) -> Callable[..., Any]:
        return lambda *operands: tuple(self._evaluate(module, operands))

    def _next_key(self) -> Array:
        assert self._key is not None
        self._draws += 1
        return jax.random.fold_in(self._key, self._draws)


def _refuse_what_has_no_rule(nodes: list[fx.Node]) -> None:
    unshaped: dict[str, list[str | None]] = defaultdict(list)
    missing: dict[str, list[str | None]] = defaultdict(list)
    writing: dict[str, list[str | None]] = defaultdict(list)
    has_such_sizes = any(map(numbers.shaped_by_data, nodes))
    for node in nodes:
        is_op = isinstance(node.target, OperatorBase) and node.target is not _COND
        if has_such_sizes and node.meta.get("unbacked_bindings") and node.target is not _COND:
            unshaped[str(node.target)].append(source_of(node))
        elif is_op and str(node.target).startswith("auto_functionalized"):
            writing[str(node.args[0])].append(source_of(node))
        elif is_op and not find_rule(node.target) and not _only_follows_data(node):
            missing[str(node.target)].append(source_of(node))
    problems = []
    if missing:
        problems.append(f"no JAX rule for {list_ops(missing)}")
    if custom := next((op for op in missing if _is_custom(op)), None):
        problems.append(
            f'to add one, put @crosspath.paths.xla.jax_rule("{_qualified(custom)}") on a function '
            "in the model's file"
        )
    if writing:
        problems.append(f"JAX cannot run a custom op that writes to an input: {list_ops(writing)}")
    if unshaped:
        problems.append(f"XLA needs sizes that do not depend on data: {list_ops(unshaped)}")
    if problems:
        raise Unsupported("; ".join(problems))


def _is_custom(op: str) -> bool:
    # Control flow, such as `while_loop`, has no library in its name.
    return "." in op and not op.startswith(("aten.", "prims."))


def _qualified(op: str) -> str:
    return op.removesuffix(".default").replace(".", "::", 1)


def _named(node: fx.Node) -> str:
    return list_ops({str(node.target): [source_of(node)]})


def _draws_random(node: fx.Node) -> bool:
    # Attention is tagged as random for its dropout, which its rule refuses.
    is_attention = "scaled_dot_product" in str(node.target)
    return (
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not is_attention
    )


def _only_follows_data(node: fx.Node) -> bool:
    """Bookkeeping around a data-dependent number, which needs no rule."""
    return numbers.is_a_check(node) or numbers.is_from_data(node) or "aten.sym_" in str(node.target)


def _cast_operands(rule: Rule, op: OpContext, args: Any) -> Any:
    if rule.casting == "as_is":
        return args
    if rule.casting == "common":
        dtype = jax_dtype(torch.result_type(*op.operands))
        return [jax.numpy.asarray(operand).astype(dtype) for operand in args]
    dtype = compute_dtype(op.dtype) if rule.casting == "compute" else op.dtype
    return fx.node.map_aggregate(args, lambda x: x.astype(dtype) if isinstance(x, Array) else x)


def _saturates(dtype: torch.dtype) -> bool:
    """XLA makes a NaN of what float8 cannot hold. Whether torch does depends on its version."""
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    return is_float8 and bool(torch.tensor(torch.inf).to(dtype).float().isfinite())


def _conform(result: Any, example: Any, shape_of: Callable[[Any], tuple[Any, ...]]) -> Any:
    """Gives a result torch's dtype, and checks that it has torch's shape."""
    if isinstance(example, tuple | list):
        if not isinstance(result, tuple | list) or len(result) != len(example):
            raise ValueError(f"torch has a sequence of {len(example)} results here")
        return [
            r if r is None else _conform(r, e, shape_of)
            for r, e in zip(result, example, strict=True)
        ]
    if not isinstance(example, torch.Tensor):
        return result
    if example.dtype == torch.complex32:
        raise CannotLower("complex32, which XLA lacks")
    array = jax.numpy.asarray(result)
    if array.dtype != jax_dtype(example.dtype) and _saturates(example.dtype):
        array = array.clip(torch.finfo(example.dtype).min, torch.finfo(example.dtype).max)
    array = array.astype(jax_dtype(example.dtype))
    for axis, (own, size) in enumerate(zip(array.shape, shape_of(example), strict=False)):
        # JAX cannot tell that two ways to write an open size, as a convolution's, are the same.
        if own != size and jax.export.is_symbolic_dim(own) and jax.export.is_symbolic_dim(size):
            nothing = [(0, size - own if at == axis else 0, 0) for at in range(array.ndim)]
            array = jax.lax.pad(array, jax.numpy.zeros((), array.dtype), nothing)
    if array.shape != shape_of(example):
        raise ValueError(f"shape {array.shape} where torch has {tuple(example.shape)}")
    return array


def training_step(
    lowering: Lowering,
    signature: Signature,
    trained: Sequence[Sequence[int]],
    arrays: Sequence[Array],
    cotangents: Sequence[Array],
    key: Any,
) -> list[Array]:
    """The gradients, then the outputs.

    `arrays` are the weights and then the inputs. `trained` has, for each thing that needs a
    gradient, its positions among them: several, for a tied weight.
    """
    count = len(lowering.weights)

    def forward(sources: list[Array]) -> tuple[list[Array], list[Array]]:
        given = list(arrays)
        for source, positions in zip(sources, trained, strict=True):
            for position in positions:
                given[position] = source
        outputs = lowering(given[:count], given[count:], key)
        return [outputs[signature.output_names.index(name)] for name in signature.seeded], outputs

    _, backward, outputs = jax.vjp(forward, [arrays[at[0]] for at in trained], has_aux=True)
    return [*backward(list(cotangents))[0], *outputs]
