"""Turns a whole model into one rank's part. Every path then compiles that same program."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.capture.internals import collective_ops
from crosspath.models.workload.module_state import read_slot, write_slot
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs
from crosspath.records.case import SEQUENCE_AXIS, Sharding

# By the id of a rank's part of a weight: the whole weight, and the axis along which it was cut.
Wholes = dict[int, tuple[Tensor, int]]


class RowsLinear(nn.Module):
    """Multiplies this rank's input features, and sums the results of all ranks."""

    def __init__(self, part: nn.Linear, sharding: Sharding, group: str) -> None:
        super().__init__()
        self.weight, self.bias = part.weight, part.bias
        self.in_features, self.out_features = part.in_features, part.out_features
        self.ranks, self.scatters, self.group = sharding.ranks, bool(sharding.sequence), group

    def forward(self, input: Tensor) -> Tensor:
        partial = F.linear(input, self.weight)
        if self.scatters:
            slices = torch.cat(partial.chunk(self.ranks, SEQUENCE_AXIS))
            total = collective_ops.reduce_scatter(slices, self.ranks, self.group)
        else:
            total = collective_ops.all_reduce(partial, self.group)
        # Added after the sum, so that it counts once.
        return total if self.bias is None else total + self.bias.to(total.dtype)


def split_module(module: nn.Module, sharding: Sharding, rank: int, group: str) -> Wholes:
    """Changes `module` in place. `group` is the name of the ranks' process group."""
    ranks, wholes = sharding.ranks, Wholes()

    def cut(slot: str, axis: int) -> None:
        if (whole := read_slot(module, slot)) is not None:
            part = nn.Parameter(_part(whole, axis, rank, ranks), requires_grad=False)
            write_slot(module, slot, part)
            wholes[id(part)] = whole, axis

    def divide(slot: str) -> None:
        write_slot(module, slot, read_slot(module, slot) // ranks)

    def gather(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        slices = collective_ops.all_gather(output, ranks, group)
        return torch.cat(slices.chunk(ranks), SEQUENCE_AXIS)

    for name in sharding.counts:
        divide(name)
    for name in sharding.columns:
        cut(f"{name}.weight", 0)
        cut(f"{name}.bias", 0)
        divide(f"{name}.out_features")
    for name in sharding.rows:
        cut(f"{name}.weight", 1)
        divide(f"{name}.in_features")
        module.set_submodule(name, RowsLinear(read_slot(module, name), sharding, group))
    for name in sharding.sequence:
        module.get_submodule(name).register_forward_hook(gather)
    return wholes


def split_inputs(inputs: Inputs, sharding: Sharding, rank: int) -> Inputs:
    if not sharding.sequence:
        return inputs
    first = iter([_part(inputs.tensors()[0], SEQUENCE_AXIS, rank, sharding.ranks)])
    return map_tensors(inputs.fresh(), lambda tensor: next(first, tensor))


def _part(whole: Tensor, axis: int, rank: int, ranks: int) -> Tensor:
    """A copy, so that the whole can be freed."""
    return whole.detach().chunk(ranks, axis)[rank].clone(memory_format=torch.contiguous_format)
