"""Which breaks and recompiles only follow from another, and which modules share a function."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from traceback import FrameSummary

from torch import nn

from crosspath.base.frames import is_model_code
from crosspath.capture.breaks.recompiles import explain, plain_guard
from crosspath.capture.internals.dynamo_hooks import Attempt, Place, Stop
from crosspath.capture.sites import function_around

# A change in the program, which would recompile a function whichever module it served.
_OF_THE_PROGRAM = ("train-eval", "global-state", "backend")
# One new size has other numbers and names in each function that it reaches.
_OF_SIZES = ("shape", "smaller-batch")


@dataclass(frozen=True)
class Lineage:
    """Where a recompile comes from."""

    guard: str
    # If the function now serves one more module: all that it has been compiled for.
    modules: Sequence[str] = ()
    after_break: Place | None = None
    # The compile ID of the first recompile that the same change caused.
    follows: str | None = None


class Echoes:
    def __init__(self) -> None:
        self._causes: list[tuple[Place, Stop]] = []
        self._compiled: dict[Place, list[Attempt]] = defaultdict(list)
        # For each change in the latest call that recompiled, the recompiles that it caused.
        self._call, self._changes = -1, dict[str, list[Attempt]]()

    def cause_of(self, place: Place, stop: Stop, attempt: Attempt) -> Place | None:
        """The earlier break without which Dynamo would have got past this one.

        A break makes Dynamo take up the functions around it one by one, and some code that it can
        inline cannot be traced alone.
        """
        caller = next((f for f in reversed(stop.callers) if is_model_code(f.filename)), None)
        is_resumed = unresumed(attempt.code.co_name) != attempt.code.co_name
        if caller and not is_resumed:
            for cause, earlier in self._broke(caller.filename, caller.lineno or 0):
                if stop.at_own_iterator or _got_past(earlier, [caller, *stop.stack]):
                    return cause
        self._causes.append((place, stop))
        return None

    def lineage_of(self, attempt: Attempt) -> Lineage | None:
        """Takes every attempt in turn. None unless it is a recompile."""
        code, module = attempt.code, attempt.module()
        start = code.co_filename, code.co_firstlineno
        compiled = self._compiled[start]
        earlier = [each for each in compiled if each.code is code and each.module() is not None]
        compiled.append(attempt)
        if not attempt.failed_guards:
            return None
        own = [each for each in earlier if each.module() is module]
        # The guards of another module's graph say nothing of what changed for this one.
        mine = (g for g in attempt.failed_guards if any(_is_from(each, g) for each in own))
        guard = plain_guard(next(mine, attempt.failed_guards[0]))
        kind = explain(guard).kind
        broke = next((cause for cause, _ in self._broke(*start)), None)
        if module is not None and earlier and not own and kind not in _OF_THE_PROGRAM:
            return Lineage(guard, _names([*earlier, attempt]), broke if attempt.is_inner else None)
        if kind == "value-after-break":
            return Lineage(guard, after_break=broke)
        change = "size" if kind in _OF_SIZES else kind if kind in _OF_THE_PROGRAM else guard
        return Lineage(guard, follows=self._first_of(change, attempt))

    def _broke(self, file: str, line: int) -> list[tuple[Place, Stop]]:
        """The breaks that stopped the tracing of the function around a line, the latest first."""
        function = function_around(file, line) if self._causes else None
        lines = range(function.lineno, (function.end_lineno or 0) + 1) if function else [line]
        return [
            (place, stop)
            for place, stop in reversed(self._causes)
            if any(frame.filename == file and frame.lineno in lines for frame in stop.stack)
        ]

    def _first_of(self, change: str, attempt: Attempt) -> str | None:
        if attempt.call != self._call:
            self._call, self._changes = attempt.call, {}
        caused = self._changes.setdefault(change, [])
        # A loop inside the call can bring a change of its own each time round.
        if any(a.code is attempt.code and a.module() is attempt.module() for a in caused):
            caused.clear()
        caused.append(attempt)
        return caused[0].compile_id if caused[1:] else None


def unresumed(function: str) -> str:
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", function)


def _got_past(earlier: Stop, frames: Sequence[FrameSummary]) -> bool:
    lines = [(frame.filename, frame.lineno) for frame in frames]
    unfinished = {(frame.filename, frame.lineno) for frame in earlier.stack}
    return earlier.traced.issuperset(lines) and lines[-1] not in unfinished


def _is_from(attempt: Attempt, guard: str) -> bool:
    return guard.startswith(f"{attempt.compile_id}: ")


def _names(attempts: Sequence[Attempt]) -> list[str]:
    root: nn.Module | None = attempts[-1].outermost()
    paths = {id(module): name for name, module in root.named_modules()} if root is not None else {}
    modules = {id(module): module for each in attempts if (module := each.module()) is not None}
    return [
        f"{path} ({type(module).__name__})"
        if (path := re.sub(r"_orig_mod\.?", "", paths.get(key, "")))
        else type(module).__name__
        for key, module in modules.items()
    ]
