"""The order in which smaller programs are tried. It compiles nothing, so it can be replayed."""

from collections.abc import Generator
from dataclasses import replace

from torch import Tensor

from crosspath.worker.reduction.program import Program

# It yields a candidate, and is sent whether that still has the fault.
Search = Generator[Program, bool, Program | None]
_SMALL_SIZES = (2, 3, 5, 9, 17, 33, 65)


def search(program: Program, sizes_too: bool) -> Search:
    smallest = yield from _fewer_ops(program)
    return (yield from _smaller_values(smallest)) if smallest and sizes_too else smallest


def _fewer_ops(whole: Program) -> Search:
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


def _smaller_values(program: Program) -> Search:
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
