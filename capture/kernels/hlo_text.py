"""Parses XLA's optimised HLO text."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_HEADING = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s*(ROOT )?%([\w.\-]+) = (\(.*?\)|\S+) ([a-z][a-z\-\d]*)\((.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\]")
NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.count * (int(bits[0]) if bits else 8) // 8


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    results: list[Array]
    attributes: str
    text: str
    is_root: bool
    operands: list["Instruction"] = field(default_factory=list)
    users: list["Instruction"] = field(default_factory=list)
    # The computations that it calls.
    bodies: list["Computation"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(array.size for array in self.results)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, pattern: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.attribute(pattern))]

    def parameters_for(self, operand: "Instruction") -> list["Instruction"]:
        """What stands for an operand inside this fusion."""
        marks = [f" parameter({at})" for at, given in enumerate(self.operands) if given is operand]
        return [m for m in self.bodies[0].instructions if any(mark in m.text for mark in marks)]

    def within(self) -> Iterator["Instruction"]:
        """The instructions of a fusion, through any nested ones; otherwise itself."""
        if self.opcode not in ("fusion", "call"):
            yield self
        if self.opcode in ("fusion", "call"):
            for body in self.bodies:
                yield from (inner for member in body.instructions for inner in member.within())


@dataclass(eq=False)
class Computation:
    heading: str
    instructions: list[Instruction] = field(default_factory=list)

    def text(self) -> str:
        return "\n".join([self.heading, *(member.text for member in self.instructions), "}\n"])


def parse(text: str) -> Computation:
    """The entry computation, from which the others are reached."""
    computations: dict[str, Computation] = {}
    entry, current = Computation(""), None
    named: dict[str, Instruction] = {}
    for line in text.splitlines():
        if heading := _HEADING.match(line):
            current = computations[heading[2]] = Computation(line)
            entry, named = current if heading[1] else entry, {}
        elif current and (found := _INSTRUCTION.match(line)):
            root, name, form, opcode, rest = found.groups()
            operands, _, attributes = rest.partition("), ")
            arrays = [
                Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
                for dtype, sizes in _ARRAY.findall(form)
            ]
            made = Instruction(name, opcode, arrays, attributes, stable(line), bool(root))
            made.operands = [named[n] for n in re.findall(r"%([\w.\-]+)", operands) if n in named]
            called = re.findall(r"%([\w.\-]+)", attributes)
            made.bodies = [computations[n] for n in called if n in computations]
            for operand in made.operands:
                operand.users.append(made)
            current.instructions.append(named.setdefault(name, made))
    return entry


def count_instructions(text: str) -> int:
    """Fusions, library calls and copies in the entry computation."""
    return sum(instruction.opcode not in NO_WORK for instruction in parse(text).instructions)


def multiplies_in_float32(text: str) -> bool:
    """Whether a matmul or a convolution has float32 operands."""
    dtypes = dict(re.findall(r"(%[\w.\-]+) = (\w+)\[", text))
    operands = re.findall(r" (?:dot|convolution)\((%[\w.\-]+)", text)
    return any(dtypes.get(operand) == "f32" for operand in operands)


def stable(text: str) -> str:
    """Without the frames of crosspath's own lowering, which say nothing about the model."""
    tables = r"^(FileNames|FunctionNames|FileLocations|StackFrames)\n(\d+ .*\n)*\n*"
    return re.sub(r" ?stack_frame_id=\d+", "", re.sub(tables, "", text, flags=re.MULTILINE))
