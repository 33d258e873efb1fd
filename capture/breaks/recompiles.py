"""From a failed guard to what changed in the user's program, and what to do about it.

Each fix is applied by a test in tests/capture/test_fixes.py, which sees the recompile go.
"""

import os
import re
import sys
from collections.abc import Sequence
from traceback import FrameSummary
from typing import NamedTuple

from crosspath.base.errors import first_line
from crosspath.base.frames import library_of
from crosspath.base.text import some_of


class Reason(NamedTuple):
    kind: str
    cause: str
    fix: str


class Wording(NamedTuple):
    """How the code that calls the model spells each setting."""

    dynamic: str = "pass dynamic=True to torch.compile"
    drop_last: str = "drop_last=True in a DataLoader"


_PLAIN = Wording()
_VARIABLE = "ACCELERATE_DYNAMO_USE_DYNAMIC"
_TENSOR = r"tensor '(?P<name>.*)' "
_SIZES = r"expected (?P<old>\d+), actual (?P<new>\d+)"
_VALUE = r"(?P<name>.+?) == (?P<old>"
_NUMBER = r"-?(\d[\d.e+-]*|inf))$"
_STRING = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# A key that is no name.
_DATA_AS_KEY = re.compile(rf"(?:(?<=[\w\])]\[)|(?<=contains\())(?!'[\w.]+'){_STRING}")
_DYNAMIC = "{dynamic}, so that the first graph takes any size above 1"
_ONCE_EACH = (
    "Each mode needs graphs of its own, once. To save that compile, evaluate the uncompiled "
    "model, or under torch.compiler.set_stance('force_eager')."
)
_SIZE_ONE = (
    "Sizes 0 and 1 get graphs of their own, even with dynamic=True. Pad that input, or drop the "
    "batch ({drop_last})."
)
_HOLD_THEM_ALL = (
    "Compile the module that holds them all, or raise torch._dynamo.config.recompile_limit if it "
    "is reached."
)
_SAME = "Make it the same in every call, before the compiled function."
_EACH_VALUE = (
    "Each value gets a graph of its own. Keep it out of the compiled function, or the same."
)
# The first that matches. Each is a pattern, a kind, a cause and a fix.
_RULES = (
    (
        r"param_groups\[\d+\]\['lr'\] == ",
        "learning-rate",
        "the learning rate is a Python float, and it changed",
        "Give the optimiser lr=torch.tensor(…), and change it in place: group['lr'].fill_(value). "
        "Torch's schedulers do so themselves.",
    ),
    (
        r"___stack\d+(\[\w+\])* == " + f"(?P<old>{_NUMBER}",
        "value-after-break",
        "a Python number that was read at a graph break, such as a loss from .item(), changed "
        "from {old}",
        "Return the tensor, and read or print it outside the compiled function.",
    ),
    (
        r"GLOBAL_STATE changed:.*grad_mode",
        "train-eval",
        "training and evaluation alternate: it is called both with gradients and under no_grad",
        _ONCE_EACH,
    ),
    (r"\.training\b", "train-eval", "train and eval mode alternate", _ONCE_EACH),
    (
        r"GLOBAL_STATE changed: *(?P<name>.*)",
        "global-state",
        "a global setting of torch changed between calls: {name}",
        _SAME,
    ),
    (
        r"tensor '(?P<name>.*\._(parameters|buffers)\[.*)' (size|stride|rank) mismatch",
        "module-size",
        "the same code runs for modules of different sizes: {name} differs",
        f"Each size needs a graph of its own. {_HOLD_THEM_ALL}",
    ),
    (
        _TENSOR + r"size mismatch at index (?P<axis>\d+)\. " + _SIZES,
        "shape",
        "axis {axis} of {name} changed from {old} to {new}",
        f"Pad to one size, or {_DYNAMIC}.",
    ),
    (
        _TENSOR + r"stride mismatch",
        "layout",
        "{name} is laid out differently in memory",
        "Call .contiguous() on it before the compiled function.",
    ),
    (
        _TENSOR + r"(?P<what>dtype|rank|requires_grad) mismatch\. *(?P<detail>.*)",
        "tensor-type",
        "the {what} of {name} changed ({detail})",
        _SAME,
    ),
    (
        _TENSOR + r"(dispatch key set|device\w*( index)?) mismatch",
        "tensor-type",
        "{name} is on another device, or autocast or inference mode was switched",
        _SAME,
    ),
    (
        r"(?P<name>[\w.\[\]']+)\.(size|stride)\(\)\[",
        "shape",
        "the shape of {name} left the range that its graph was made for; sizes 0 and 1 always "
        "get their own",
        "Pad to a few fixed sizes, all above 1.",
    ),
    (
        r"_hooks\b",
        "hooks",
        "a module's hooks changed after it was compiled",
        "Register hooks before the first compiled call.",
    ),
    (
        r"len\((?P<name>.*)\) == (?P<old>\d+)",
        "length",
        "the length of {name} changed from {old}",
        "Stack the items in one tensor, or keep the container out of the compiled function.",
    ),
    (
        _VALUE + _NUMBER,
        "python-number",
        "{name} is a Python number, and it changed from {old}",
        "Make it a tensor, and update it in place or pass it in.",
    ),
    (
        r"BACKEND_MATCH|Backend match failed",
        "backend",
        "it was compiled under two backends, or two sets of options",
        "Call torch.compile once, and keep what it returns.",
    ),
    (
        r"___check_obj_id\((?P<name>[^,]*),|invalidated because (?P<gone>.*) got deallocated"
        r"|(?P<code>\S+)\.__code__",
        "new-object",
        "{name} is another object than in the last call",
        "Make it once, and use the same one in every call.",
    ),
    (
        r"___check_type_id\((?P<name>[^,]*),|expected type of '(?P<gone>.*)' to be"
        r"|(?P<code>\S+) is (not )?None",
        "python-type",
        "{name} changed its type, or between None and a value",
        _SAME,
    ),
    (
        _VALUE + r"'…')$",
        "python-value",
        "{name} is a Python string, and it changed",
        _EACH_VALUE,
    ),
    (
        _VALUE + r".*)",
        "python-value",
        "{name} is a Python value, and it changed from {old}",
        _EACH_VALUE,
    ),
)
_SMALLER_BATCH = Reason(
    "smaller-batch",
    "a batch is smaller, as the last one often is: {new} after {old}, in {name}",
    f"Drop or pad that batch ({{drop_last}}), or {_DYNAMIC}.",
)
_OTHER = Reason("other", "something that the graph depends on changed; the guard says what", _SAME)


def plain_guard(guard: str) -> str:
    """Drops Dynamo's compile ID, its trailing remark, and any string, which can be a prompt."""
    subject, equals, value = re.sub(r"^\d+/\d+(_\d+)?: ", "", guard).partition(" == ")
    guard = _DATA_AS_KEY.sub("'…'", subject + equals + without_strings(value))
    return first_line(guard).partition(" #")[0].strip()


def without_strings(text: str) -> str:
    """The names in `kwargs['mask']` and the like stay."""
    return re.sub(rf"([\w\])]\['\w+'\])|{_STRING}", lambda found: found[1] or "'…'", text)


def wording_for(callers: Sequence[FrameSummary]) -> Wording:
    """A training framework calls torch.compile or makes the DataLoader in its user's place."""
    wording, files = _PLAIN, [frame.filename for frame in callers]
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    plugin = getattr(state, "_shared_state", {}).get("dynamo_plugin")
    is_accelerates = getattr(plugin, "backend", "NO") != "NO"
    # Its launcher writes over the variable.
    launched = " (for `accelerate launch`: --dynamo_use_dynamic)" if _VARIABLE in os.environ else ""
    if any(file.endswith("/transformers/trainer.py") for file in files):
        wording = wording._replace(drop_last="dataloader_drop_last=True in TrainingArguments")
        if is_accelerates:
            return wording._replace(dynamic=f"set {_VARIABLE}=true{launched}")
    elif is_accelerates:
        given = "give Accelerator dynamo_plugin=TorchDynamoPlugin(backend=…, dynamic=True)"
        return wording._replace(dynamic=given + launched)
    elif {"lightning", "pytorch_lightning"} & set(map(library_of, files)):
        before = "hand Lightning's Trainer torch.compile(model, dynamic=True)"
        return wording._replace(dynamic=before)
    return wording


def shared_by(modules: Sequence[str], reason: Reason) -> Reason:
    """For a function that is compiled again because one more module goes through it."""
    kind = "module-size" if reason.kind == "module-size" else "different-modules"
    cause = f"different modules go through one function: {some_of(modules)}"
    return Reason(kind, cause, f"Modules that differ need a graph each. {_HOLD_THEM_ALL}")


def explain(guard: str, wording: Wording = _PLAIN) -> Reason:
    for pattern, *words in _RULES:
        if found := re.search(pattern, guard):
            parts, reason = found.groupdict(), Reason(*words)
            parts["name"] = _as_written(
                parts.get("name") or parts.get("gone") or parts.get("code") or ""
            )
            if parts.get("axis") == "0" and int(parts["new"]) < int(parts["old"]):
                reason = _SMALLER_BATCH
            if parts.get("axis") and min(int(parts["old"]), int(parts["new"])) < 2:
                reason = reason._replace(fix=_SIZE_ONE)
            fix = reason.fix.format(**wording._asdict())
            return Reason(reason.kind, reason.cause.format(**parts), fix)
    return _OTHER


def in_words(guard: str) -> str:
    reason = explain(guard)
    if re.match(r"2 <= .*\.size\(\)|.*\.size\(\)\[\d+\] != 1$", guard):
        return "a size of 1 needs its own compile"
    return guard if reason is _OTHER else reason.cause


def _as_written(name: str) -> str:
    name = re.sub(r"\._(modules|parameters|buffers)\['(\w+)'\]", r".\2", name)
    name = re.sub(r"\b(?:[GL]|kwargs)\['(\w+)'\]", r"\1", name)
    return re.sub(r"^___stack\d+.*", "a value carried over a graph break", name)
