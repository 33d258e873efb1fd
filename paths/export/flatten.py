"""A workload as one graph from tensors to tensors, for the compilers outside PyTorch.

Plain `torch.export` loses mutated buffers on the way to ONNX, and refuses outputs that are not
registered pytrees. So the module is wrapped: its state goes in and comes out as ordinary tensors.
"""

import copy
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, is_concrete_int
from torch.fx.traceback import annotate, preserve_node_meta
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode

from crosspath.base.errors import PathError, Unsupported, raised_at, raised_in
from crosspath.base.frames import calling_site, file_and_line
from crosspath.capture.internals.fx_ops import SITE, origin_of
from crosspath.capture.internals.names import load_dynamo, tree_leaves, tree_map_only
from crosspath.models.workload import training
from crosspath.models.workload.function import takes_a_training_step
from crosspath.models.workload.module_state import Checkpoint, UnfilledSlots, read_slot, write_slot
from crosspath.models.workload.tree import form, leaves, map_tensors
from crosspath.models.workload.workload import Inputs, Outcome, Workload, to_outcome
from crosspath.paths.contract import Target
from crosspath.paths.export.decompositions import export_workarounds, without_block_masks
from crosspath.paths.export.value_checks import CheckingValues, refuse_unchecked_indices

load_dynamo()  # export needs it; loaded now, it counts as neither compile time nor memory
_SYMBOLIC_DTYPES = {
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
    torch.SymBool: torch.bool,
}


@dataclass
class Signature:
    """How the graph's flat inputs and outputs stand for the model's."""

    output_names: list[str] = field(default_factory=list)
    constant_outputs: dict[str, Any] = field(default_factory=dict)
    # The positions of the inputs that the last outputs replace for the next call.
    fed_back: list[int] = field(default_factory=list)
    # In training, the outputs from which the backward pass starts, each as its fake tensor.
    seeded: dict[str, Tensor] = field(default_factory=dict)
    # The graph writes to the inputs in `fed_back`, and does not return them.
    in_place: bool = False
    # What the model returned while it was traced, with fake tensors in it.
    traced_output: Any = None
    # Whether plain `torch.export` would know the classes that the outputs come in.
    has_plain_outputs: bool = True
    # Whether ops that only PyTorch can run get stand-ins, and the note of each that did.
    portable: bool = False
    stand_ins: set[str | None] = field(default_factory=set)
    # What the graph checks of its values. Their flags come after the model's own outputs.
    value_checks: list[str] = field(default_factory=list)
    # By an input's position and axis: the op during which an open axis became a plain number.
    fixed_by: dict[tuple[int, int], str] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        return sorted(filter(None, self.stand_ins))

    def named(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Raises what eager would, if the graph found a value that it checks to be bad."""
        outputs = list(outputs)
        flags = outputs.pop(-1 - len(self.fed_back)).tolist() if self.value_checks else []
        for check, is_broken in zip(self.value_checks, flags, strict=True):
            if is_broken:
                raise IndexError(f"the model needs that {check}")
        return dict(zip(self.output_names, outputs, strict=True))

    def outcome(self, outputs: Sequence[Tensor]) -> Outcome:
        return to_outcome([*self.named(outputs).items(), *self.constant_outputs.items()])

    def carry(self, outputs: Sequence[Any], inputs: list[Any], state: list[Any]) -> None:
        """Moves a call's last outputs into the inputs and the state that they replace."""
        for position, value in zip(reversed(self.fed_back), reversed(outputs), strict=False):
            if position < len(inputs):
                inputs[position] = value
            else:
                state[position - len(inputs)] = value


def baked_inputs(workload: Workload, inputs: Inputs) -> dict[str, Any]:
    """The arguments that are not tensors, and so become constants. Text is given by its digest."""
    return {
        name: form(value) if isinstance(value, str) else value
        for name, value in workload.named_inputs(inputs)
        if isinstance(value, bool | int | float | str)
    }


def export(
    workload: Workload,
    inputs: Inputs,
    target: Target,
    dynamic_axes: list[list[int]] | None = None,
    in_place: bool = False,
    portable: bool = True,
) -> tuple[ExportedProgram, Signature]:
    """The graph takes `inputs.tensors()`, then `workload.state()`."""
    if takes_a_training_step(workload.module):
        raise Unsupported("a step with its own backward pass cannot be exported; --train can be")
    if target.for_export and (frozen := workload.effects.python_state):
        raise Unsupported(
            f"self.{frozen[0]} changes from call to call in Python, and the file would freeze it; "
            "keep it in a buffer of a fixed shape, or export the path inductor"
        )
    target.enter("export")
    signature = Signature(in_place=in_place, portable=portable)
    layout = torch.contiguous_format if in_place else torch.preserve_format
    state = workload.state()
    example = tuple(
        tensor.detach()
        .clone(memory_format=layout)
        .requires_grad_(workload.train and tensor.requires_grad)
        for tensor in [*inputs.tensors(), *state]
    )
    count = len(example) - len(state)
    signature.fed_back = [*workload.effects.inputs, *range(count, len(example))]
    shapes = None
    if dynamic_axes:
        dynamic_dims = [dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in dynamic_axes]
        shapes = ((*dynamic_dims, *[None] * len(state)),)
    python_state = Checkpoint(workload.module, workload.effects.python_state)
    unfilled = UnfilledSlots(workload.module)  # tracing would leave fake tensors in them
    try:
        flat = _Flat(workload, inputs, target, signature)
        with preserve_node_meta(), torch.set_grad_enabled(workload.train):
            program = torch.export.export(flat, example, dynamic_shapes=shapes, strict=False)
        if target.for_export:
            refuse_unchecked_indices(program.graph_module)
        return without_block_masks(program) if signature.notes else program, signature
    except GuardOnDataDependentSymNode as error:
        site = raised_at(error)
        raise PathError(
            "torch.export cannot trace a data-dependent condition" + (f" at {site}" if site else "")
        ) from error
    except Exception as error:
        if raised_in(error, "triton"):
            raise Unsupported(
                f"torch.export cannot trace the model's own Triton kernel at {raised_at(error)}; "
                "for xla, launch it inside a torch.library.custom_op, and give that a jax_rule"
            ) from error
        raise
    finally:
        python_state.restore()
        unfilled.empty()


def source_of(node: torch.fx.Node) -> str | None:
    """The model's innermost line behind a node, as FILE:LINE."""
    return origin_of(node).line


def list_ops(sites_by_op: dict[str, list[str | None]]) -> str:
    def listed(op: str, sites: list[str | None]) -> str:
        known = [site for site in dict.fromkeys(sites) if site]
        return f"{op} ({', '.join(known)})" if known else op

    return "; ".join(listed(op, sites) for op, sites in sites_by_op.items())


class _MarkingSites(TorchFunctionMode):
    """Export's own stack traces leave out every function that is not called `forward`."""

    def __init__(self, trains: bool) -> None:
        self._trains = trains

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # inside a branch of `torch.cond`
            return func(*args, **(kwargs or {}))
        site = calling_site()
        with annotate({SITE: site and f"{site[0]}:{site[1]}"}):
            if self._trains and not torch.is_grad_enabled():  # a graph does not keep `no_grad`
                args = tree_map_only(Tensor, _stopped, args) if _makes_values(func) else args
            return func(*args, **(kwargs or {}))


class _WatchingSizes(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], fixed_by: dict[tuple[int, int], str]) -> None:
        sizes = {(at, axis): n for at, x in enumerate(inputs) for axis, n in enumerate(x.shape)}
        self._sizes = {axis: n for axis, n in sizes.items() if isinstance(n, torch.SymInt)}
        self._fixed_by = fixed_by

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        were_open = [axis for axis, size in self._sizes.items() if not is_concrete_int(size)]
        result = func(*args, **(kwargs or {}))
        for axis in (axis for axis in were_open if is_concrete_int(self._sizes[axis])):
            site = calling_site()
            where = f" at {file_and_line(site)}" if site else ""
            self._fixed_by[axis] = f"{getattr(func, '__name__', func)}{where}"
        return result


class _Flat(nn.Module):
    def __init__(
        self, workload: Workload, inputs: Inputs, target: Target, signature: Signature
    ) -> None:
        super().__init__()
        self.model = workload.module
        self.training = False
        # In a closure, export does not take these for attributes of the model.
        self._parts = lambda: (workload, inputs, target, signature)

    def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
        workload, template, target, signature = self._parts()
        copied = () if signature.in_place else signature.fed_back
        given = (t.clone() if i in copied else t for i, t in enumerate(flat))
        kept = (leaf for _, leaf in leaves(template) if isinstance(leaf, Tensor | BlockMask))
        template = copy.deepcopy(template, {id(leaf): leaf for leaf in kept})
        stand_ins = (
            export_workarounds(signature.stand_ins.add) if signature.portable else nullcontext()
        )
        inputs = map_tensors(template, lambda _: next(given))
        checking = CheckingValues(workload.input_names(inputs), inputs.tensors())
        checks = checking if target.for_export else nullcontext()
        watching = _WatchingSizes(flat, signature.fixed_by)
        originals = {slot: read_slot(self.model, slot) for slot in workload.effects.state}
        try:
            for slot, value in originals.items():
                write_slot(self.model, slot, map_tensors(value, lambda _: next(given)))
            with (
                target.mixed_precision(),
                _MarkingSites(workload.train),
                watching,
                stand_ins,
                checks,
            ):
                output = self.model(*inputs.args, **inputs.kwargs)
            observed = {name: _as_tensor(leaf) for name, leaf in workload.observe(output, inputs)}
        finally:
            for slot, value in originals.items():
                write_slot(self.model, slot, value)
        if workload.train:
            signature.seeded = {name: observed[name] for name in training.seeded(observed)}
            _refuse_own_backward(signature.seeded.values())
        signature.output_names = [k for k, leaf in observed.items() if isinstance(leaf, Tensor)]
        signature.constant_outputs = {
            k: v for k, v in observed.items() if not isinstance(v, Tensor)
        }
        signature.traced_output = output
        signature.has_plain_outputs = all(
            isinstance(leaf, Tensor | None) for leaf in tree_leaves(output)
        )
        results = [observed[name] for name in signature.output_names]
        signature.value_checks = list(checking.broken)
        if signature.value_checks:
            results.insert(len(results) - len(signature.fed_back), checking.flags())
        changed = [flat[position] for position in signature.fed_back]
        return _written_back(results, changed) if signature.in_place else tuple(results)


def _written_back(results: list[Tensor], changed: list[Tensor]) -> tuple[Tensor, ...]:
    """The last results go into `changed`, unless the model wrote them there itself."""
    count = len(results) - len(changed)
    rebound = [
        pair for pair in zip(changed, results[count:], strict=True) if pair[0] is not pair[1]
    ]
    # A result may be a view of what is about to be overwritten.
    outputs = [output.clone() if rebound else output for output in results[:count]]
    for tensor, value in [(tensor, value.clone()) for tensor, value in rebound]:
        tensor.copy_(value)
    return tuple(outputs)


def _makes_values(func: Any) -> bool:
    """Not a property, and not an op that writes to its operand."""
    return not getattr(func, "__name__", "").endswith(
        ("__get__", "__set__", "__setitem__", "_grad_")
    )


def _stopped(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _refuse_own_backward(outputs: Iterable[Tensor]) -> None:
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            if isinstance(step, BackwardCFunction) and not step.name().startswith("Generated"):
                raise Unsupported(f"export drops the hand-written backward pass {step.name()}")
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]


def _as_tensor(leaf: Any) -> Any:
    dtype = _SYMBOLIC_DTYPES.get(type(leaf))
    return leaf if dtype is None else torch.scalar_tensor(leaf, dtype=dtype)
