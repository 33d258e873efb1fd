"""Keeps ranks in step: one that made a call more than the others would wait for ever."""

from pathlib import Path

import torch
from torch import Tensor, distributed

from crosspath.base.errors import Unsupported

_joined = False


def join_group(rendezvous: Path, rank: int, ranks: int, device: torch.device) -> str:
    """Waits for the other ranks, and returns the name of their process group."""
    global _joined
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise Unsupported("this torch was built without torch.distributed and gloo")
    backends = "cpu:gloo"
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
        backends += f",{device.type}:{distributed.get_default_backend_for_device(device)}"
    store = distributed.FileStore(str(rendezvous), ranks)
    distributed.init_process_group(backends, store=store, rank=rank, world_size=ranks)
    _joined = True
    assert distributed.group.WORLD
    return distributed.group.WORLD.group_name


def all_ranks(condition: bool) -> bool:
    """Whether it holds on every rank. A loop that ends by the clock has to ask this."""
    if not _joined:
        return condition
    votes = torch.tensor([int(condition)], device="cpu")
    distributed.all_reduce(votes, distributed.ReduceOp.MIN)
    return bool(votes)


def gathered(part: Tensor, axis: int) -> Tensor:
    """Every rank's part of a tensor on the CPU, end to end."""
    part = part.contiguous()
    parts = [torch.empty_like(part) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, part)
    return torch.cat(parts, axis)
