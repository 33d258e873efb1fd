"""Which tensors of a call are alive at its peak, and the lines that wrote them."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from crosspath.base.frames import short_path
from crosspath.capture.internals.names import running_step, tree_leaves
from crosspath.capture.kernel_builder import SourceOp
from crosspath.records.kernels import Holder


@dataclass
class _Allocation:
    """Times are counts of the kernels that had run."""

    bytes: int
    made: int
    freed: int | None = None
    # Inductor writes a later result into a buffer that it is done with.
    writers: list[tuple[int, SourceOp]] = field(default_factory=list)

    def is_alive(self, moment: int) -> bool:
        return self.made <= moment and (self.freed is None or moment < self.freed)


class LiveTensors:
    """It holds no tensor itself. What a kernel takes and gives back inside one launch is unseen."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu, self._now = on_gpu, 0
        self._backward_starts: int | None = None
        self._allocations: list[_Allocation] = []
        # None for memory that was there before the call.
        self._known = weakref.WeakKeyDictionary[UntypedStorage, _Allocation | None]()

    def ran(self, read: Any, written: list[tuple[Any, SourceOp]]) -> None:
        for storage in self._storages(read):
            self._known.setdefault(storage, None)
        if self._backward_starts is None and running_step() is not None:
            self._backward_starts = self._now
        for value, origin in written:
            for storage in self._storages(value):
                if storage not in self._known:
                    self._known[storage] = self._follow(storage)
                if allocation := self._known[storage]:
                    allocation.writers.append((self._now, origin))
        self._now += 1

    def holders(self) -> list[Holder]:
        """Asked while the call's result is still held."""
        changes = [0] * (self._now + 1)
        for each in self._allocations:
            changes[each.made] += each.bytes
            changes[self._now if each.freed is None else each.freed] -= each.bytes
        held = list(itertools.accumulate(changes))
        peak = held.index(max(held))
        by_origin = defaultdict[tuple[Any, ...], list[tuple[int, bool]]](list)
        for each in (each for each in self._allocations if each.bytes and each.is_alive(peak)):
            when, origin = [writer for writer in each.writers if writer[0] <= peak][-1]
            place = (None, None, origin.module or None)
            site = origin.site and (short_path(origin.site[0]), origin.site[1], None)
            by_origin[site or place].append((each.bytes, self._is_saved(each, when)))
        found = [
            Holder(
                sum(n for n, _ in own), file, line, module, len(own), sum(n for n, s in own if s)
            )
            for (file, line, module), own in by_origin.items()
        ]
        return sorted(found, key=lambda holder: -holder.bytes)

    def _is_saved(self, allocation: _Allocation, written: int) -> bool:
        """It outlives the forward pass, and the backward pass frees it or writes over it."""
        start = self._backward_starts
        if start is None or written >= start or not allocation.is_alive(start):
            return False
        return allocation.freed is not None or allocation.writers[-1][0] >= start

    def _follow(self, storage: UntypedStorage) -> _Allocation:
        allocation = _Allocation(storage.nbytes(), self._now)
        self._allocations.append(allocation)
        weakref.finalize(storage, lambda: setattr(allocation, "freed", self._now))
        return allocation

    def _storages(self, value: Any) -> Iterator[UntypedStorage]:
        for leaf in tree_leaves(value):
            is_plain = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided
            if is_plain and leaf.is_cpu != self._on_gpu:
                yield leaf.untyped_storage()
