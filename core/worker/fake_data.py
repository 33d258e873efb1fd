"""Swaps a workload's data for tensors that hold no values."""

import torch
from torch import Tensor, nn

from crosspath.models.workload.slots import read_slots, write_slot
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Workload


def empty_on(workload: Workload, dtype: torch.dtype | None, device: torch.device) -> None:
    """Under a fake mode this allocates nothing. Ties and strides are kept."""
    made: dict[int, Tensor] = {}

    def empty(tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            is_cast = dtype and tensor.is_floating_point() and tensor.element_size() > 1
            like = {"dtype": dtype if is_cast else tensor.dtype, "device": device}
            new = torch.empty_strided(tensor.shape, tensor.stride(), **like)  # type: ignore[arg-type]
            is_parameter = isinstance(tensor, nn.Parameter)
            made[id(tensor)] = (
                nn.Parameter(new, tensor.requires_grad)
                if is_parameter
                else new.requires_grad_(tensor.requires_grad)
            )
        return made[id(tensor)]

    slots, workload.inputs = map_tensors(
        held := (read_slots(workload.module), workload.inputs), empty
    )
    for name in held[0]:
        write_slot(workload.module, name, slots[name])
