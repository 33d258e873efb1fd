"""Draws a large model's random weights on every core. torch's generator uses one."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from crosspath.capture.internals.names import TorchDispatchMode

_FILLS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
# Each piece has a seed of its own, so the values do not depend on the number of threads.
_PIECE = 1 << 20


class ParallelInit(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FILLS or args[0].numel() <= _PIECE or not args[0].is_contiguous():
            return func(*args, **(kwargs or {}))

        def fill(piece: Tensor, seed: int) -> None:
            func(piece, *args[1:], generator=torch.Generator().manual_seed(seed))

        pieces = args[0].data.view(-1).split(_PIECE)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, pieces, torch.randint(2**32, [len(pieces)]).tolist()))
        return args[0]
