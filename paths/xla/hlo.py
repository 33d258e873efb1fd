"""Reads XLA's optimised HLO text."""

import re

from crosspath.capture.kernels.hlo_text import NO_WORK, parse


def count_instructions(text: str) -> int:
    """Fusions, library calls and copies in the entry computation."""
    return sum(instruction.opcode not in NO_WORK for instruction in parse(text).instructions)


def multiplies_in_float32(text: str) -> bool:
    """Whether a matrix product or a convolution has float32 operands."""
    dtypes = dict(re.findall(r"(%[\w.\-]+) = (\w+)\[", text))
    operands = re.findall(r" (?:dot|convolution)\((%[\w.\-]+)", text)
    return any(dtypes.get(operand) == "f32" for operand in operands)
