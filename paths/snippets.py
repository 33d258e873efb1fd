"""The parts of the lines that `tune` prints, and that the loader of a torch path runs.

The lines change nothing for the rest of the process: `fast` enters its settings on each call, which
also makes them hold in any thread.
"""

import keyword
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from crosspath.capture.internals.shape_guards import Guard
from crosspath.models.workload.function import takes_a_training_step
from crosspath.models.workload.module_state import SCALARS
from crosspath.models.workload.tree import form
from crosspath.models.workload.workload import positional_names
from crosspath.paths import standalone
from crosspath.paths.contract import Target, Workload
from crosspath.runtime import machine

if TYPE_CHECKING:  # it loads Dynamo, which a start-up that is being timed has to do itself
    from crosspath.paths.export import ExportedGraph

# Read now, before a worker is held to fewer cores.
_ALL_THREADS = machine.default_threads()
_FAST = """\
def fast(*args, **kwargs):
{first}    with {scopes}:
        return {function}(*args, **kwargs)
"""
_AS_EXPORTED = """\
def as_exported({parameters}):
    if not ({conditions}):
        raise ValueError({message!r})
    return ({args}), {{{kwargs}}}
"""


def chosen_threads(target: Target) -> int | None:
    """None if it ran on all of this machine's, which says nothing of another machine."""
    return target.threads if target.threads < _ALL_THREADS and not target.on_gpu else None


def calling(
    function: str,
    workload: Workload,
    target: Target,
    patches: Sequence[str] = (),
    takes_turns: bool = False,
) -> str:
    """Defines `fast`, which calls `function` in the target's settings and in `patches`."""
    trains = workload.train or takes_a_training_step(workload.module)
    lines, scopes = _settings(target)
    if workload.train and scopes:
        lines += f"# Run the backward pass inside `with {', '.join(scopes)}:` too.\n"
    scopes += patches
    if scopes or takes_turns:  # some of the settings are the whole process's while they hold
        lines, scopes = f"{lines}import threading\nlock = threading.RLock()\n", ["lock", *scopes]
    scopes.append("torch.enable_grad()" if trains else "torch.no_grad()")
    lines += _FAST.format(first="", scopes=", ".join(scopes), function=function)
    if target.transforms.captured:
        lines += f"{standalone.helper('cuda_graph')}fast = graphed(fast)\n"
    return lines


def calling_a_package(compiling: str, target: Target) -> str:
    """Defines `fast` after `exporting`, from the lines that compile `package`."""
    lines, scopes = _settings(target)
    entered = ", ".join([*scopes, "torch.no_grad()"])
    lines += f"with {entered}:\n{textwrap.indent(compiling, '    ')}"
    lines += "import threading\nlock = threading.Lock()\n"
    first = "    args, kwargs = as_exported(*args, **kwargs)\n"
    return lines + _FAST.format(first=first, scopes=f"lock, {entered}", function="package")


def exporting(workload: Workload, graph: "ExportedGraph") -> str | None:
    parts = exporting_parts(workload, graph)
    return "".join(parts) if parts else None


def exporting_parts(workload: Workload, graph: "ExportedGraph") -> tuple[str, str] | None:
    """Makes `program` with plain `torch.export`, if that would give this graph.

    The second part defines `as_exported`, which puts a call's arguments into the program's order.
    """
    inputs, signature, axes = workload.inputs, graph.signature, graph.axes
    places = {f"args[{index}]": value for index, value in enumerate(inputs.args)}
    places |= {f"kwargs[{key!r}]": value for key, value in inputs.kwargs.items()}
    given = {place: value for place, value in places.items() if isinstance(value, Tensor)}
    is_flat = all(isinstance(value, (Tensor, *SCALARS)) for value in places.values())
    is_named = all(key.isidentifier() and not keyword.iskeyword(key) for key in inputs.kwargs)
    if signature.fed_back or signature.stand_ins:
        return None
    if not (is_flat and is_named and signature.has_plain_outputs):
        return None
    lines = (
        ["shapes, auto = torch.export.ShapesCollection(), torch.export.Dim.AUTO"] if axes else []
    )
    for (place, tensor), own in zip(given.items(), axes or (), strict=False):
        if any(tensor.shape[axis] < 2 for axis in own):  # export would fix such an axis
            return None
        if own:
            lines.append(f"shapes[{place}] = {{{', '.join(f'{axis}: auto' for axis in own)}}}")
    shapes = ", dynamic_shapes=shapes" if axes else ""
    lines.append(
        f"with torch.no_grad():\n    program = torch.export.export(model, args, kwargs{shapes})"
    )
    return "\n".join(lines) + "\n", _as_exported(workload, axes, graph.shapes.guards)


def _as_exported(workload: Workload, axes: list[list[int]] | None, guards: list[Guard]) -> str:
    """A function with the model's own parameters, so that Python binds them by name."""
    inputs, names = workload.inputs, positional_names(workload.module)
    first = [*names, *(f"arg{n}" for n in range(len(names), len(inputs.args)))][: len(inputs.args)]
    values = dict(zip(first, inputs.args, strict=True)) | inputs.kwargs
    by_position = list(first)
    for name in names[len(first) :]:
        if name not in values:
            break
        by_position.append(name)
    by_name = [name for name in values if name not in by_position]
    tensors = [name for name, value in values.items() if isinstance(value, Tensor)]
    conditions = [_equals(n, value) for n, value in values.items() if n not in tensors]
    for name, own in zip(tensors, axes or [[] for _ in tensors], strict=True):
        shape = enumerate(values[name].shape)
        conditions.append(f"{name}.dtype == {values[name].dtype}")
        conditions.append(f"{name}.ndim == {values[name].ndim}")
        conditions += [f"{name}.shape[{axis}] == {n}" for axis, n in shape if axis not in own]
    conditions += [
        f"({guard.text.format(*tensors)})" for guard in guards if guard.kind != "excluded"
    ]

    def passed(name: str) -> str:
        return f"{name}.contiguous()" if name in tensors else name

    return "import hashlib, math\n" + _AS_EXPORTED.format(
        parameters=", ".join([*by_position, *(["*", *by_name] if by_name else [])]),
        conditions="\n            and ".join(conditions or ["True"]),
        message="the graph was not exported for these arguments",
        args="".join(f"{passed(name)}, " for name in first).rstrip(),
        kwargs=", ".join(f"{name!r}: {passed(name)}" for name in inputs.kwargs),
    )


def _equals(name: str, value: object) -> str:
    """Text can be a prompt, and these lines are stored in the run."""
    if not isinstance(value, str):
        return f"{name} == {value!r}"
    digest = form(value).removeprefix("str#")
    return f"hashlib.sha256(ascii({name}).encode()).hexdigest().startswith({digest!r})"


def _settings(target: Target) -> tuple[str, list[str]]:
    """What a worker has set for this target: functions that set it, and the calls to enter."""
    if count := chosen_threads(target):
        return standalone.helper("threads"), [f"threads({count})"]
    if target.device.type == "cuda" and target.dtype in ("float32", "tf32"):
        return standalone.helper("tf32"), [f"tf32({target.dtype == 'tf32'})"]
    return "", []
