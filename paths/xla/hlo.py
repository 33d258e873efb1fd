"""Reads XLA's optimised HLO text."""

import re

_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_OPCODE = re.compile(r" = (?:\(.*?\)|\S+) ([a-z][a-z\-]*)\(")


def count_instructions(text: str) -> int:
    """Fusions, library calls and copies in the entry computation."""
    entry = text.partition("\nENTRY ")[2].partition("\n}")[0]
    return sum(opcode not in _NO_WORK for opcode in _OPCODE.findall(entry))


def multiplies_in_float32(text: str) -> bool:
    """Whether a matrix product or a convolution has float32 operands."""
    dtypes = dict(re.findall(r"(%[\w.\-]+) = (\w+)\[", text))
    operands = re.findall(r" (?:dot|convolution)\((%[\w.\-]+)", text)
    return any(dtypes.get(operand) == "f32" for operand in operands)
