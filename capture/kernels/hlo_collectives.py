"""The collectives among XLA's instructions."""

from crosspath.capture.kernels.hlo_text import Instruction

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


def exchanges_in(instruction: Instruction) -> list[tuple[str, int]]:
    """The kind and the whole message's bytes, for each collective that it starts."""
    if instruction.opcode == "async-start":
        wrapped = (member for body in instruction.bodies for member in body.instructions)
        return [exchange for member in wrapped for exchange in exchanges_in(member)]
    return [
        (kind, _message_bytes(member))
        for member in instruction.within()
        if (kind := member.opcode.removesuffix("-start")) in _KINDS
    ]


def _message_bytes(member: Instruction) -> int:
    sent = sum(operand.size for operand in member.operands)
    if member.opcode == "all-gather-start":  # its result lists its operands too
        return member.size - sent
    return member.size if member.opcode == "all-gather" else sent
