"""From a model's calls to the mix that is timed, and to the buckets that it may be padded to."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy
from torch import Tensor

from crosspath.base.errors import describe
from crosspath.base.stats import strata
from crosspath.capture.internals.names import tree_leaves
from crosspath.commands.tune.records import FindTraffic
from crosspath.commands.tune.worker.padding_blame import line_that_sees_padding
from crosspath.models.workload.workload import Effects, Inputs
from crosspath.paths.eager import TorchCallable
from crosspath.paths.export.dynamic_shapes import shapes_of
from crosspath.paths.standalone.buckets import bucketed, padded
from crosspath.paths.transforms.buckets import argument_names
from crosspath.records.artifacts import Traffic
from crosspath.records.case import Buckets
from crosspath.verify.check_call import CompiledWorkload, check_call
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel

_MOST_TIMED = 16
_BUCKET_COUNTS = (1, 2, 4, 8)
# An argument's name, with an axis.
Dimension = tuple[tuple[str, int], ...]


def find(context: WorkerContext, request: FindTraffic) -> Traffic:
    model, traits = LoadedModel(context, request.artifacts), request.artifacts.traits
    calls, reference = model.workload.calls, model.reference(request.artifacts.calls)
    # Calls of one shape are timed as one.
    first: dict[object, int] = {}
    counts = Counter[int]()
    for at, count in enumerate(traits.counts):
        if not reference.expected(at + 1).raises:
            counts[first.setdefault(shapes_of(calls[at]), at)] += count
    if len(counts) < 2 or not counts.total():
        return Traffic()
    by_size = sorted(counts, key=lambda at: sum(x.numel() for x in calls[at].tensors()))
    mix = strata({at: counts[at] for at in by_size}, _MOST_TIMED)
    found = Traffic(mix, counts.total(), traits.traffic.shapes or len(counts))
    if model.workload.effects != Effects() or request.artifacts.trains:
        found.unpadded.append("this model: padding would get into its gradients or its state")
        return found
    admitted = []
    for dimension, sizes in _dimensions(model, by_size).items():
        longest = Buckets(dimension, (), (max(sizes.values()),))
        plan = _admit(model, longest, {at: sizes[at] for at in (by_size[0], *mix)})
        if isinstance(plan, str):
            found.unpadded.append("{} [{}]: ".format(*dimension[0]) + plan)
            continue
        histogram = Counter[int]()
        for at, size in sizes.items():
            histogram[size] += counts[at]
        admitted.append((plan, histogram))
    useful = [k for k in _BUCKET_COUNTS if any(k < len(sizes) for _, sizes in admitted)]
    for count in dict.fromkeys(useful[:1] + useful[-2:]):
        found.buckets[count] = tuple(
            replace(plan, sizes=best_buckets(histogram, count))
            for plan, histogram in admitted
            if count < len(histogram)
        )
    return found


def best_buckets(histogram: Mapping[int, int], count: int) -> tuple[int, ...]:
    """The `count` sizes with which the calls, once padded, are smallest in sum."""
    sizes = sorted(histogram)
    below = numpy.array([0, *itertools.accumulate(histogram[size] for size in sizes)])
    # The least sum for the first N sizes, and where the last bucket of that starts.
    least = numpy.array([0.0, *(numpy.array(sizes) * below[1:])])
    starts = [[0] * len(least)]
    for _ in range(count - 1):
        sums = [least[:n] + size * (below[n] - below[:n]) for n, size in enumerate(sizes, 1)]
        starts.append([0, *(int(each.argmin()) for each in sums)])
        least = numpy.array([0.0, *(each.min() for each in sums)])
    chosen: list[int] = []
    end = len(sizes)
    for start in reversed(starts):
        if end:
            bisect.insort(chosen, sizes[end - 1])
            end = start[end]
    return tuple(chosen)


def _dimensions(model: LoadedModel, calls: list[int]) -> dict[Dimension, dict[int, int]]:
    """Axes that change, and are always equal, with their size in each of the calls."""
    workload = model.workload
    given = [workload.arguments(workload.calls[at]) for at in calls]
    together = defaultdict(list)
    for name, example in given[0].items():
        values = [each.get(name) for each in given]
        if all(isinstance(x, Tensor) and x.ndim == example.ndim for x in (example, *values)):
            for axis, sizes in enumerate(zip(*(x.shape for x in values), strict=True)):  # type: ignore[union-attr]
                if len(set(sizes)) > 1:
                    together[sizes].append((name, axis))
    return {tuple(axes): dict(zip(calls, sizes, strict=True)) for sizes, axes in together.items()}


def _admit(model: LoadedModel, plan: Buckets, sizes: dict[int, int]) -> Buckets | str:
    """The plan with its outputs, if eager is right behind it on these calls, or else why not."""
    workload, names = model.workload, argument_names(model.workload)
    reference, (longest,) = model.reference(model.artifacts.calls), plan.sizes
    shortest = min(sizes, key=sizes.__getitem__)

    def run(inputs: Inputs) -> object:
        return workload.step(workload.module, inputs, model.target.mixed_precision())

    def both(at: int) -> tuple[Inputs, Inputs]:
        plain = workload.calls[at]
        args, kwargs, _ = padded(plain.args, plain.kwargs, names, [astuple(plan)])
        return plain, Inputs(tuple(args), kwargs)

    try:
        short, long = (
            [leaf.shape for leaf in tree_leaves(run(inputs)) if hasattr(leaf, "shape")]
            for inputs in both(shortest)
        )
    except Exception as error:
        return f"with padding, eager raises {describe(error)}"
    outputs = tuple(
        (position, axis)
        for position, pair in enumerate(zip(short, long, strict=False))
        for axis, change in enumerate(zip(*pair, strict=False))
        if change == (sizes[shortest], longest) and change[0] != change[1]
    )
    plan = replace(plan, outputs=outputs)
    function = bucketed(workload.module, names, [astuple(plan)])
    compiled = TorchCallable(workload, model.target, function)
    subject = CompiledWorkload(workload, model.target, compiled, model.tolerance, False)
    for at in sizes:
        result = check_call(subject, workload.calls[at], reference.expected(at + 1)).result
        if result.status == "wrong" and (line := line_that_sees_padding(run, *both(at))):
            return f"the result depends on the padding, from {line} on"
        if result.status != "ok":
            return f"with padding, eager is {result.status}: {result.reason}"
    return plan
