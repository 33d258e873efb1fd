"""The bytes and FLOPs of one of XLA's instructions, by arithmetic on its shapes."""

import math

from crosspath.capture import flop_counts
from crosspath.capture.kernels.hlo_text import NO_WORK, Computation, Instruction

MOVES = NO_WORK | {
    *("broadcast", "concatenate", "convert", "copy", "copy-start", "copy-done", "pad", "reshape"),
    *("reverse", "slice", "dynamic-slice", "dynamic-update-slice", "transpose", "bitcast-convert"),
}
CONTROL = {"while", "conditional"}
_TAKES_PART = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}


def target_of(instruction: Instruction) -> str:
    return instruction.attribute(r'custom_call_target="([^"]*)"')


def is_matmul(instruction: Instruction) -> bool:
    named = any(part in target_of(instruction) for part in ("gemm", "matmul", "conv", "fmha"))
    return named or instruction.opcode in ("dot", "convolution", "ragged-dot", "scaled-dot")


def reads_low_precision(instruction: Instruction) -> bool:
    arrays = (array for operand in instruction.operands for array in operand.results)
    return any(a.dtype != "pred" and len(a.shape) > 1 and a.size <= a.count for a in arrays)


def traffic(instruction: Instruction) -> tuple[int | None, int | None]:
    if instruction.opcode in CONTROL:
        return None, None
    if instruction.opcode == "fusion":
        needed = _shares_needed(instruction.bodies[0])
        read = round(sum(x.size * share for x, share in needed.items() if x.opcode == "parameter"))
        root = next(member for member in needed if member.is_root)
        return read, sum(map(_written_by, root.operands if root.opcode == "tuple" else [root]))
    if instruction.opcode in _TAKES_PART:
        return instruction.size, instruction.size
    operands = instruction.operands[instruction.opcode in _UPDATES :]
    read = sum(operand.size for operand in set(operands))
    # A library's further results are its workspace.
    written = instruction.results[0].size if is_matmul(instruction) else _written_by(instruction)
    return read, written


def flops(instruction: Instruction) -> int | None:
    if instruction.opcode not in ("fusion", "call"):
        return _own_flops(instruction)
    needed = _shares_needed(instruction.bodies[0])
    each = ((flops(member), share) for member, share in needed.items())
    return flop_counts.total([count and round(count * share) for count, share in each])


def _shares_needed(body: Computation) -> dict[Instruction, float]:
    """A fusion works out only those elements of each value that its result depends on."""
    shares: dict[Instruction, float] = {}

    def taken(value: Instruction, user: Instruction) -> float:
        if user.operands[0] is value and user.opcode in _UPDATES:
            return 0.0
        if user.operands[0] is value and user.opcode in _TAKES_PART:
            return shares[user] * user.size / max(value.size, 1)
        one_for_one = [a.count for a in user.results] == [a.count for a in value.results]
        in_step = user.opcode == "reduce" or (one_for_one and not is_matmul(user))
        return shares[user] if in_step else 1.0

    for value in reversed(body.instructions):
        shares[value] = min(1.0, sum(taken(value, user) for user in value.users) + value.is_root)
    return shares


def _written_by(value: Instruction) -> int:
    """An update is made in place. Where XLA cannot do that, it adds a copy, which is listed."""
    if value.opcode == "bitcast":
        return _written_by(value.operands[0])
    return value.operands[_UPDATES[value.opcode]].size if value.opcode in _UPDATES else value.size


def _own_flops(member: Instruction) -> int | None:
    opcode, target = member.opcode, target_of(member)
    if opcode in MOVES or opcode in ("iota", "gather", "scatter"):
        return 0
    if "fmha" in target:
        return _attention_flops(member, "Backward" in target)
    if opcode == "convolution" or "conv" in target:
        labels = member.attribute(r"dim_labels=\w+_(\w+)->")
        if "o" not in labels or "Backward" in target:
            return None
        filters = member.operands[1].results[0]
        return 2 * member.results[0].count * filters.count // filters.shape[labels.index("o")]
    if is_matmul(member):
        axes = member.numbers(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)')
        left = member.operands[0].results[0].shape
        return 2 * member.results[0].count * math.prod(left[axis] for axis in axes)
    if opcode in ("reduce", "reduce-window"):
        return member.operands[0].results[0].count
    if opcode in CONTROL or opcode in ("custom-call", "sort", "fft"):
        return None
    return member.results[0].count if member.results else 0


def _attention_flops(member: Instruction, backward: bool) -> int:
    """JAX hands cuDNN [batch, seq, heads, head size]."""
    shapes = [operand.results[0].shape for operand in member.operands[:3]]
    by_head = [(batch, heads, seq, size) for batch, seq, heads, size in shapes]
    return flop_counts.attention(by_head, 'CAUSAL"' in member.attributes, backward)
