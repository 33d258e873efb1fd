"""Names each cause of a graph break, and says what to do about it."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    # Searched for in Dynamo's message, whose first line is its label for the break.
    pattern: str
    fix: str


KINDS = (
    Kind(
        "deliberate",
        r"\A.*(compiler\.disable|graph_break\(\)|skip_frame\(\)|_dynamo\.disable|disallow_in_graph)",
        "The code asks for this break. Remove the request if the code can now be traced, or wrap "
        "the function with torch.library.custom_op to keep it opaque inside one graph.",
    ),
    Kind(
        "data-dependent-branch",
        r"(?i)\A.*data.dependent (branch|assert|jump)",
        "Compute both sides and choose with torch.where, or use torch.cond. For a check that "
        "only raises, use torch._check or make it outside forward.",
    ),
    Kind(
        "tensor-to-python",
        r"\A.*(\.item\(\)|\.tolist\(\)|Data dependent operator|\.numpy\(\))|_local_scalar_dense",
        "Keep the value in a tensor (mask instead of slicing), pass it in as a Python number, or "
        "set --compile-option capture_scalar_outputs=true.",
    ),
    Kind(
        "data-dependent-shape",
        r"(?i)\A.*(dynamic shape operator|dynamic slicing|data.dependent)|guard on data.dependent",
        "Keep a fixed shape (torch.where or masked_fill, not nonzero, unique or a boolean index), "
        "or set --compile-option capture_dynamic_output_shape_ops=true.",
    ),
    Kind(
        "print-or-log",
        r"builtin (operator )?`?print|logging\.Logger|_warnings\.warn|`warn`|builtin print",
        "Remove the call, move it out of forward, or put it under "
        "`if not torch.compiler.is_compiling():`.",
    ),
    Kind(
        "recurrent-module",
        r"\A.*(RNN|GRU|LSTM)|allow_rnn",
        "Dynamo leaves nn.RNN, nn.GRU and nn.LSTM alone. Set --compile-option allow_rnn=true, or "
        "write the loop with their cell modules.",
    ),
    Kind(
        "autograd-call",
        r"(?i)\A.*(backward|requires_grad|retain_grad|autograd)",
        "Move the autograd call out of forward, or use torch.func.grad, which can be traced.",
    ),
    Kind(
        "exception",
        r"(?i)\A.*(observed exception|raise|assertion)",
        "Test for the condition instead of raising and catching, or check it outside forward.",
    ),
    Kind(
        "untraceable-call",
        r"(?i)\A.*(skipped|builtin|unsupported (function|method)|non-tensor|c extension|call)",
        "Make the call outside forward and pass its result in, rewrite it with torch ops, or wrap "
        "it with torch.library.custom_op.",
    ),
)
_OTHER_FIX = "Rewrite the line with tensor ops and plain Python, or move it out of forward."


def classify(text: str) -> tuple[str, str]:
    """The kind and its fix. A cause that we do not know gets Dynamo's own hint, if it has one."""
    for kind in KINDS:
        if re.search(kind.pattern, text):
            return kind.name, kind.fix
    hint = re.search(r"Hint: (.*)", text)
    return "other", f"{_OTHER_FIX} Dynamo's hint: {hint[1]}" if hint else _OTHER_FIX
