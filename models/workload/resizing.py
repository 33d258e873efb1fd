"""A call at other sizes, made from the values of a real one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs

# For each key, its axes by a tensor's number of dimensions.
_AXES: dict[str, Mapping[int, tuple[int, ...]]] = {
    "batch": dict.fromkeys(range(1, 6), (0,)),
    "seq": {2: (1,), 3: (1,)},
    "size": {4: (2, 3)},
}


def at_sizes(inputs: Inputs, sizes: Mapping[str, int | None], name: str) -> Inputs:
    """A key is an axis of the first tensor that has it, and of those that are as long there."""
    shapes = [list(tensor.shape) for tensor in inputs.tensors()]
    for key, size in ((key, size) for key, size in sizes.items() if size):
        places = [(shape, axis) for shape in shapes for axis in _AXES[key].get(len(shape), ())]
        if not places:
            raise CrosspathError(
                f"{name} has no input with an axis for {key}.",
                "batch is axis 0, seq is axis 1 of 2 or 3, and size is the last two of 4.",
            )
        first = [shape[axis] for shape, axis in places if shape is places[0][0]]
        for shape, axis in places:
            shape[axis] = size if shape[axis] in first else shape[axis]
    return resized(inputs, shapes)


def resized(inputs: Inputs, shapes: Sequence[Sequence[int]]) -> Inputs:
    """Stretched and not cycled, so that a text keeps its last token, and padding its side."""
    remaining = iter(shapes)

    def stretched(tensor: Tensor) -> Tensor:
        for axis, size in enumerate(next(remaining)):
            old, lines = tensor.shape[axis], tensor.movedim(axis, -1)
            if size == old:
                continue
            if tensor.dtype == torch.int64 and old > 1 and bool((lines.diff() == 1).all()):
                lines = lines[..., :1] + torch.arange(size, device=tensor.device)  # positions
            else:
                lines = lines[..., torch.linspace(0, old - 1, size).round().long()]
            tensor = lines.movedim(-1, axis)
        return tensor.clone(memory_format=torch.contiguous_format)

    return map_tensors(inputs, stretched)
