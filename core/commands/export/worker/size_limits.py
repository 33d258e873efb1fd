"""The sizes that an export's loader takes: what export assumed, and what probes then showed."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from crosspath.base.errors import PathError, reason_for
from crosspath.capture.internals.shape_guards import Guard
from crosspath.commands.export.worker.size_probes import SizeProbes, at_least
from crosspath.models.workload.module_state import Checkpoint
from crosspath.models.workload.resizing import resized
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.export import dynamic_shapes
from crosspath.runtime.protocol import Failure
from crosspath.verify.check_call import check_call
from crosspath.verify.devices import still_works
from crosspath.verify.judge import Expected, overflows
from crosspath.verify.near_ties import WatchingWrites
from crosspath.verify.oracle import Oracle
from crosspath.worker.runner import Runner

# A probe's outputs are held in float64 too, so they get this many elements or twice the example's.
_OUTPUT_ELEMENTS = 2**23


def verified_limits(
    runner: Runner, guards: list[Guard], calls: list[Inputs], is_narrow: bool
) -> list[Guard]:
    """`calls` are verified already. Raises if the graph is wrong at a size that it should take."""
    if not runner.target.dynamic_dims:
        return []
    axes = dynamic_shapes.require_dynamic_axes(runner.workload)
    named = [dynamic_shapes.shapes_of(call) for call in calls]
    example = dynamic_shapes.best_example(replace(runner.workload, calls=calls), axes)
    probes = SizeProbes(guards, axes, named, dynamic_shapes.shapes_of(example), is_narrow)
    given = [resized(example, shapes) for shapes in probes.shapes(_most_elements(runner))]
    lifted = {guard for shapes in named for guard in probes.broken(shapes)}
    narrowed: list[Guard] = []
    for inputs, fault in _faults(runner, given):
        shapes = dynamic_shapes.shapes_of(inputs)
        if not all(dynamic_shapes.holds(guard, shapes) for guard in narrowed):
            continue
        broken = probes.broken(shapes)
        if fault is None:
            lifted.update(broken)
        elif broken:
            narrowed.append(Guard(" or ".join(guard.text for guard in broken), "op"))
        else:
            forms = zip(runner.workload.input_names(inputs), shapes, strict=True)
            where = ", ".join(f"{name}={list(shape)}" for name, shape in forms)
            raise PathError(f"it is wrong at a size that nobody named, {where}: {fault}")
    kept = [guard for guard in probes.doubtful if guard not in lifted]
    limits = list(dict.fromkeys([*probes.firm, *kept, *narrowed]))
    for position, axis in probes.free:
        is_ever_empty = any(shapes[position][axis] == 0 for shapes in named)
        if at_least(2, (position, axis)) not in limits and not is_ever_empty:
            limits.append(at_least(1, (position, axis)))
    return limits


def _most_elements(runner: Runner) -> float:
    """For a probe's inputs, taking the outputs to grow in step with them."""
    results = runner.model.reference().expected(1).eager.items()
    outputs = sum(x.numel() for n, x in results if n.startswith("output") and isinstance(x, Tensor))
    inputs = sum(tensor.numel() for tensor in runner.workload.inputs.tensors())
    return inputs * max(_OUTPUT_ELEMENTS / max(outputs, 1), 2)


def _faults(runner: Runner, probes: list[Inputs]) -> Iterator[tuple[Inputs, str | None]]:
    """For each probe that the graph answers and eager can judge, what is wrong, if anything."""
    # The graph goes first: on a GPU, an index that eager refuses would end the device's context.
    try:
        answered = [inputs for inputs in probes if _answers(runner, inputs)]
    except Exception as error:
        if still_works(runner.target.device):
            raise
        raise Failure("crashed", "run", reason_for(error)) from error
    if not answered:
        return
    eager = runner.model.pristine()
    is_defined = [_is_defined(eager, runner, inputs) for inputs in answered]
    oracle = Oracle(eager, runner.model.artifacts.snapshot, runner.target)
    references = oracle.on_other_inputs(answered, runner.model.reference(), lambda _: None)
    for inputs, defined, expected in zip(answered, is_defined, references, strict=True):
        if (defined or expected.raises) and not overflows(expected):
            yield inputs, _fault(runner, inputs, expected)
    runner.compiled.reset()


def _answers(runner: Runner, inputs: Inputs) -> bool:
    """Where it raises, so does its loader, which is no silent difference."""
    runner.compiled.reset()
    return check_call(runner, inputs.fresh(), Expected({}, {})).exception is None


def _is_defined(eager: Workload, runner: Runner, inputs: Inputs) -> bool:
    """Stretching repeats indices, and PyTorch does not say which of two writes stays."""
    start, given = Checkpoint(eager.module, eager.effects.state), inputs.fresh()
    try:
        with WatchingWrites(), runner.target.mixed_precision():
            eager.module(*given.args, **given.kwargs)
    except Exception:
        return False
    finally:
        start.restore()
    return True


def _fault(runner: Runner, inputs: Inputs, expected: Expected) -> str | None:
    runner.compiled.reset()
    result = check_call(runner, inputs.fresh(), expected).result
    return result.reason if result.is_finding and not result.like_rounding else None
