"""Names each cause of a graph break, and says what to do about it.

Each fix is applied by a test in tests/capture/test_fixes.py, which sees the break go.
"""

import re
from dataclasses import dataclass

from crosspath.capture.internals.dynamo_hooks import Stop, registry

_CONFIG = "torch._dynamo.config"


@dataclass(frozen=True)
class Kind:
    name: str
    # Searched for in Dynamo's message, whose first line is its label for the break.
    pattern: str
    fix: str
    # A statement that can remove the break with no other edit.
    setting: str | None = None


_MOVE_OUT = "Do it outside the compiled function and pass the result in"
_UNLESS_COMPILING = "put it under `if not torch.compiler.is_compiling():`"
_PRINT_FIX = f"Move the call out of the compiled function, or {_UNLESS_COMPILING}."
_AUTOGRAD_FIX = (
    "Compile the forward pass and the loss, and make this call outside: the backward pass of "
    "their graphs is still compiled. Or use torch.func.grad, which can be traced."
)
_CALL_FIX = f"{_MOVE_OUT}, rewrite it with torch ops, or wrap it with torch.library.custom_op."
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
        "only raises, use torch._assert_async(condition, message), which stays in the graph.",
    ),
    Kind(
        "tensor-to-python",
        r"\A.*(\.item\(\)|\.tolist\(\)|Data dependent operator|\.numpy\(\))|_local_scalar_dense",
        "Keep the value in a tensor (mask instead of slicing), or return the tensor and read it "
        "outside the compiled function.",
        f"{_CONFIG}.capture_scalar_outputs = True",
    ),
    Kind(
        "data-dependent-shape",
        r"(?i)\A.*(dynamic shape operator|dynamic slicing|data.dependent)|guard on data.dependent",
        "Keep a fixed shape: torch.where or masked_fill, not nonzero, unique or a boolean index.",
        f"{_CONFIG}.capture_dynamic_output_shape_ops = True",
    ),
    Kind(
        "print-or-log",
        r"builtin (operator )?`?print|builtin print",
        _PRINT_FIX,
        f"{_CONFIG}.reorderable_logging_functions.add(print)",
    ),
    Kind(
        "print-or-log",
        r"builtin `_warnings\.warn|`warn`",
        _PRINT_FIX,
        f"import warnings; {_CONFIG}.reorderable_logging_functions.add(warnings.warn)",
    ),
    Kind(
        "print-or-log",
        r"logging\.Logger",
        f"{_PRINT_FIX} The setting drops such messages from compiled code.",
        f"import logging; {_CONFIG}.ignore_logger_methods.update("
        "getattr(logging.Logger, name) for name in ('debug', 'info', 'warning'))",
    ),
    Kind("print-or-log", r"\A.*reorder a debugging function", _PRINT_FIX),
    Kind(
        "recurrent-module",
        r"\A.*(RNN|GRU|LSTM)|allow_rnn",
        "Dynamo leaves nn.RNN, nn.GRU and nn.LSTM alone. Write the loop with their cell modules.",
        f"{_CONFIG}.allow_rnn = True",
    ),
    Kind(
        "autograd-call",
        r"\A.*(Tensor\.backward|trace_autograd_ops)",
        _AUTOGRAD_FIX,
        f"{_CONFIG}.trace_autograd_ops = True",
    ),
    Kind("autograd-call", r"(?i)\A.*(backward|requires_grad|retain_grad|autograd)", _AUTOGRAD_FIX),
    Kind(
        "module-construction",
        r"\A.*(Uninitialized nn\.Module|nn\.Parameter)|\A.*sourceless builder[\s\S]*torch\.nn\.",
        "Make the module, parameter or buffer once, in __init__, and not in each call.",
    ),
    Kind(
        "exception",
        r"(?i)\A.*(observed exception|raise|assertion)",
        "Test for the condition instead of raising and catching, or check it outside the "
        "compiled function.",
    ),
    Kind(
        "untraceable-call",
        r"(?i)\A.*(skipped|builtin|unsupported (function|method)|non-tensor|c extension|call"
        r"|C-implemented|implemented in C|not implemented in python|Untraceable)",
        _CALL_FIX,
    ),
)
# For the rest of torch's registry, by the class of hint that it gives the break.
_BY_HINT = (
    Kind("dynamo-bug", "likely to be a Dynamo bug", f"Torch calls this its own bug. {_MOVE_OUT}."),
    Kind(
        "rejected-code",
        "may result in an error when running in eager",
        f"Torch takes this for a mistake. If it does run in eager: {_MOVE_OUT.lower()}.",
    ),
    Kind("unsupported-python", "", f"Dynamo cannot trace this construct. {_MOVE_OUT}."),
)
_OTHER = Kind("other", "", f"{_MOVE_OUT}, or rewrite the line with tensor ops and plain Python.")
_OPTIMISER = Kind(
    "optimiser",
    "",
    "Torch's optimisers break here on purpose, and the update itself is still compiled. To lose "
    "the break, call step() and zero_grad() outside the compiled function.",
)
UNTIL_THEN = " Until then, move it out of any loop, try or with block, so tracing can resume."


def classify(stop: Stop) -> Kind:
    is_inside = "/torch/optim/" in stop.stack[-1].filename
    if is_inside or re.search(r"\A.*(skipped|disable)[\s\S]*Optimizer\.zero_grad", stop.text):
        return _OPTIMISER
    for kind in KINDS:
        if re.search(kind.pattern, stop.text):
            return kind
    if known := registry().get(stop.label):
        return next(kind for kind in _BY_HINT if kind.pattern in known[1])
    return _OTHER


def fix_from_outside(kind: Kind, library: str) -> str:
    """For a line that the user cannot edit."""
    if kind is _OPTIMISER:
        return kind.fix
    return (
        f"It lies inside {library}, and no fix was tried here. `crosspath breaks` tries settings, "
        "what guards the line, and compiling only the submodules around it."
    )
