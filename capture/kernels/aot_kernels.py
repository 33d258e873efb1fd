"""The kernels of an AOTInductor package, from the schedule that it was generated from."""

import re
import textwrap
from collections.abc import Callable

from crosspath.base.errors import NotMeasured
from crosspath.capture import launches
from crosspath.capture.drafts import Draft, Findings
from crosspath.capture.internals.aot import Recording
from crosspath.capture.kernels import matching

# A Triton kernel is defined by a call that holds its source as a string.
_QUOTED = re.compile(r"'''(.*)'''", re.DOTALL)
_UNSTABLE = re.compile(r"^\s*(#|//) kernel path:.*\n?|/\S+/inductor/", re.MULTILINE)


def planned(recording: Recording) -> list[Draft]:
    notes = recording.notes
    if notes is None or notes.failure:
        why = notes.failure if notes else "it was compiled in another process"
        raise NotMeasured(f"Inductor's schedule could not be read: {why}")
    drafts = [draft.copy() for draft in notes.drafts]
    for draft in drafts:
        if body := recording.definitions.get(draft.kernel.name):
            quoted = _QUOTED.search(body)
            draft.code = {"source": textwrap.dedent(quoted[1] if quoted else body).strip() + "\n"}
    return drafts


def findings(recording: Recording, call: Callable[[], object], on_gpu: bool) -> Findings:
    drafts, notes = planned(recording), recording.notes
    assert notes
    if on_gpu:
        symbols = [draft.kernel.name for draft in drafts]
        found = matching.by_names(drafts, symbols, launches.typical_call(call))
    else:
        found = Findings(drafts, notes=["kernels are not timed: the package calls them from C++"])
    found.placed, found.unplaced, found.folded = notes.placed, notes.unplaced, notes.folded
    found.not_fused = [(drafts[one], drafts[other], why) for one, other, why in notes.not_fused]
    found.files = {"wrapper-1.cpp": _UNSTABLE.sub("", recording.wrapper), "graph-1.fx": notes.graph}
    return found
