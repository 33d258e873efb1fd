"""Copies of a module's data, on which eager runs while a compiled path's own data waits."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from crosspath.models.workload.module_state import (
    Checkpoint,
    python_numbers,
    read_slots,
    write_slot,
)
from crosspath.models.workload.snapshot import cast_values
from crosspath.models.workload.workload import Workload


@dataclass(frozen=True)
class StateCopy:
    slots: dict[str, Any]
    numbers: list[Any]

    @staticmethod
    def of(workload: Workload) -> "StateCopy":
        slots = cast_values(read_slots(workload.module), None, copy=True)
        return StateCopy(slots, python_numbers(workload.module))

    def install(self, workload: Workload, dtype: torch.dtype | None = None) -> None:
        """Inside `set_aside`. The module gets a further copy, so this one stays as it is."""
        _write_all(workload, cast_values(self.slots, dtype, copy=True))
        for put_back in self.numbers:
            put_back()


@contextlib.contextmanager
def set_aside(workload: Workload) -> Iterator[None]:
    """On leaving, the module has the very tensors that it had, so no compiled guard fails."""
    own = read_slots(workload.module)
    changing = Checkpoint(workload.module, workload.effects.state + workload.effects.python_state)
    try:
        yield
    finally:
        _write_all(workload, own)
        changing.restore()


def _write_all(workload: Workload, slots: dict[str, Any]) -> None:
    if workload.unfilled:
        workload.unfilled.empty(slots, workload.effects.python_state)
    for name, value in slots.items():
        write_slot(workload.module, name, value)
