"""How a sequence of calls varies, for the paths that compile for given shapes."""

from torch import Tensor
from torch.export import ExportedProgram

from crosspath.models.workload.slots import SCALARS
from crosspath.models.workload.tree import form
from crosspath.paths.contract import Inputs, Target, Unsupported, Workload

Axes = list[list[int]]


def require_dynamic_axes(workload: Workload) -> Axes:
    axes = workload.dynamic_axes()
    if axes is None:
        raise Unsupported("the calls differ in their number of tensors or of dimensions")
    if not any(axes):
        raise Unsupported("no axis of any input changes over the calls")
    return axes


def axes_to_open(workload: Workload, target: Target) -> Axes | None:
    return require_dynamic_axes(workload) if target.open_axes else None


def best_example(workload: Workload, axes: Axes) -> Inputs:
    """The first call with the fewest open axes of size 0 or 1, which export would fix for good."""

    def too_small(call: Inputs) -> int:
        sizes = (t.shape[axis] for t, own in zip(call.tensors(), axes, strict=True) for axis in own)
        return sum(size < 2 for size in sizes)

    return min(workload.calls, key=too_small)


def form_of(workload: Workload, inputs: Inputs) -> dict[str, str]:
    """All that a static graph depends on: each tensor's dtype and shape, each other value."""
    named = workload.named_inputs(inputs)
    return {name: form(leaf) for name, leaf in named if isinstance(leaf, (Tensor, *SCALARS))}


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    changed = (f"{name} is now {new}" for name, new in now.items() if before.get(name) != new)
    return next(changed, None) if before else None


class AcceptedShapes:
    """The inputs that an exported graph takes. `check` refuses others, saying why."""

    def __init__(
        self, workload: Workload, example: Inputs, program: ExportedProgram, axes: Axes | None
    ) -> None:
        self._workload, self._axes = workload, axes
        self._names = workload.input_names(example)
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        user_inputs = program.graph_signature.user_inputs[: len(self._names)]
        self._traced = [placeholders[str(name)].meta["val"] for name in user_inputs]

    def check(self, inputs: Inputs) -> None:
        if self._workload.input_names(inputs) != self._names:
            raise Unsupported(f"the graph takes exactly these tensors: {', '.join(self._names)}")
        for position, (given, traced) in enumerate(
            zip(inputs.tensors(), self._traced, strict=True)
        ):
            name = self._names[position]
            if (given.dtype, given.ndim) != (traced.dtype, traced.ndim):
                raise Unsupported(f"refused: the graph takes {name} as {form(traced)}")
            for axis, size in enumerate(traced.shape):
                if str(size).isdigit() and given.shape[axis] != int(size):
                    fixed = f"{name}.shape[{axis}] = {size}"
                    if self._axes and axis in self._axes[position]:
                        raise Unsupported(f"export baked in {fixed}, as len() or int() makes it do")
                    raise Unsupported(f"refused: it needs {fixed}")
