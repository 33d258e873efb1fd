"""A straight run of torch calls as Python statements, and the order in which it is shrunk."""

import copy
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.models.workload.workload import Inputs, Workload

# The statements name tensors so, and nothing else in them looks like it.
NAME = re.compile(r"\bt\d+\b")
_SMALL_SIZES = (2, 3, 5, 9, 17, 33, 65)


@dataclass(frozen=True)
class RecordedOp:
    name: str
    statement: str
    reads: tuple[str, ...]
    results: tuple[str, ...]
    # The tensor that it changes in place.
    writes: str | None
    site: tuple[str, int] | None
    module: str


@dataclass(frozen=True)
class OpProgram:
    ops: Sequence[RecordedOp]
    values: dict[str, Tensor]
    # The values that are the module's own, which a compiler may fold. The rest are arguments.
    constants: frozenset[str]
    # Results that the model returned, or that ops which were cut away read.
    needed: frozenset[str]

    @property
    def arguments(self) -> list[str]:
        return [name for name in self.values if name not in self.constants]

    @property
    def returned(self) -> list[str]:
        consumed = {name for op in self.ops for name in op.reads if name != op.writes}
        results = (name for op in self.ops for name in op.results)
        return [name for name in results if name in self.needed or name not in consumed]

    def source(self, also_returns: Sequence[str] = ()) -> str:
        body = [
            *(op.statement for op in self.ops),
            f"return [{', '.join([*self.returned, *also_returns])}]",
        ]
        own = (
            NAME.sub(lambda m: f"self.{m[0]}" if m[0] in self.constants else m[0], line)
            for line in body
        )
        parameters = ", ".join(["self", *self.arguments])
        head = f"class Model(torch.nn.Module):\n    def forward({parameters}):\n"
        return head + "".join(f"        {line}\n" for line in own)

    def workload(self, train: bool) -> Workload:
        namespace: dict[str, Any] = {"torch": torch, "__name__": "reduced"}
        exec(compile(self.source(), "<reduced>", "exec"), namespace)
        module: nn.Module = namespace["Model"]().train(train)
        values, written = copy.deepcopy(self.values), {op.writes for op in self.ops}
        for name, value in values.items():
            value.requires_grad_(train and value.is_floating_point() and name not in written)
            if name in self.constants:
                setattr(module, name, value)
        return Workload(module, Inputs(tuple(values[name] for name in self.arguments)), train=train)

    def part(self, kept: Sequence[RecordedOp]) -> "OpProgram":
        """What the ops that are left out would have computed comes in as values."""
        own = {id(op) for op in kept}
        made = {name for op in kept for name in op.results}
        wanted = dict.fromkeys(name for op in kept for name in op.reads if name not in made)
        scope: dict[str, Any] = {"torch": torch, **copy.deepcopy(self.values)}
        values: dict[str, Tensor] = {}
        for op in self.ops:
            if op is kept[0]:  # together, so that inputs which overlap still do
                values = copy.deepcopy(
                    {name: scope[name] for name in wanted if name in self.values}
                )
            if id(op) in own:
                cut = (name for name in op.reads if name in wanted and name not in values)
                values |= {name: scope[name].clone() for name in cut}
                if op is kept[-1]:
                    break
            exec(op.statement, scope)
        outside = {name for op in self.ops if id(op) not in own for name in op.reads}
        return OpProgram(kept, values, self.constants & values.keys(), self.needed | outside)

    def with_values(self, change: Callable[[Tensor], Tensor]) -> "OpProgram":
        return replace(self, values={name: change(value) for name, value in self.values.items()})

    def resized(self, size: int, new: int) -> "OpProgram":
        """Every axis of that size is cut short, and the statements' numbers follow."""

        def cut(value: Tensor) -> Tensor:
            value = value[tuple(slice(new if n == size else n) for n in value.shape)].clone()
            is_index = not value.is_floating_point() and value.dtype != torch.bool and value.numel()
            return (
                value.where(value < 0, value % new)
                if is_index and new <= value.max() < size
                else value
            )

        number = re.compile(rf"(?<![\w.-]){size}(?![\w.])")
        ops = [replace(op, statement=number.sub(str(new), op.statement)) for op in self.ops]
        return replace(self.with_values(cut), ops=ops)


# It yields a candidate, and is sent whether that still has the fault.
Search = Generator[OpProgram, bool, OpProgram | None]


def search(program: OpProgram, sizes_too: bool) -> Search:
    smallest = yield from _fewer_ops(program)
    return (yield from _smaller_values(smallest)) if smallest and sizes_too else smallest


def _fewer_ops(whole: OpProgram) -> Search:
    program = whole
    # Most faults lie in one op, and halving finds the first such in the fewest compiles.
    while (half := len(program.ops) // 2) > 0:
        for ops in (program.ops[:half], program.ops[half:]):
            if (yield (candidate := program.part(ops))):
                program = candidate
                break
        else:
            break
    if program is whole and not (whole.ops and (yield whole)):
        return None
    length = len(program.ops) // 3
    while length:
        for start in reversed(range(0, len(program.ops), length)):
            kept = [*program.ops[:start], *program.ops[start + length :]]
            if kept and (yield (candidate := program.part(kept))):
                program = candidate
        length //= 2
    return program


def _smaller_values(program: OpProgram) -> Search:
    plain = replace(program.with_values(_plain), constants=frozenset())
    if (yield plain):
        program = plain
    for size in sorted({n for value in program.values.values() for n in value.shape}, reverse=True):
        for new in (new for new in _SMALL_SIZES if new < size):
            if (yield (candidate := program.resized(size, new))):
                program = candidate
                break
    return program


def _plain(value: Tensor) -> Tensor:
    """In memory of its own, and short to write."""
    short = value.double().round(decimals=2).to(value.dtype) if value.is_floating_point() else value
    return short.contiguous().clone()
