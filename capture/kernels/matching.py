"""On a GPU the profiler's launches are the list, and what we know of each is matched to them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from crosspath.capture.kernels.drafts import Draft, Findings
from crosspath.capture.launches import Launch
from crosspath.kernel_records import Kernel

_LIBRARIES = {
    "NCCL": r"nccl",
    "cuDNN": r"cudnn|fprop|dgrad|wgrad|nchwToNhwc|nhwcToNchw|implicit_convolve|winograd",
    "ATen": r"at::native|at_cuda_detail|pytorch_flash|fmha_cutlass|at::cuda|softmax_warp",
    "cuBLAS": r"cublas|nvjet|gemm|gemv|splitK|^void dot_kernel|^void reduce_1Block",
}
_COPY = re.compile(r"[Mm]em(cpy|set)|void at::native.*multi_tensor_apply.*Copy")
# Launches that prepare for a library's main kernel, and those that finish after it.
_PREPARES = re.compile(r"^[Mm]emset|nchwToNhwc|[pP]adding|convertTensor|transpose")
_FINISHES = re.compile(r"splitK|nhwcToNchw|reduce_1Block|epilogue")


def library_of(launch: str) -> str | None:
    return next((name for name, mark in _LIBRARIES.items() if re.search(mark, launch)), None)


def by_ranges(
    drafts: Sequence[Draft], marked: Sequence[tuple[str, int | None]], plain: Sequence[Launch]
) -> Findings:
    """`marked` is a watched call, each launch with its draft's index. `plain` was not watched."""
    owners: list[Draft | None] = [None] * len(plain)
    names = [name for name, _ in marked], [launch.name for launch in plain]
    for block in difflib.SequenceMatcher(None, *names, autojunk=False).get_matching_blocks():
        for step in range(block.size):
            index = marked[block.a + step][1]
            owners[block.b + step] = None if index is None else drafts[index]
    return _one_for_each(plain, owners)


def by_names(drafts: Sequence[Draft], symbols: Sequence[str], plain: Sequence[Launch]) -> Findings:
    """Generated kernels are known by their symbols, and library calls by their order."""
    waiting: dict[str, list[Draft]] = defaultdict(list)
    for draft, symbol in zip(drafts, symbols, strict=True):
        waiting[symbol].append(draft)
    owners = [waiting[x.name].pop(0) if waiting.get(x.name) else None for x in plain]
    matched = set(owners)
    rest = [draft for draft in drafts if draft not in matched]
    # XLA compiles identical kernels once, under the first one's symbol.
    reused = [i for i, owner in enumerate(owners) if owner is None and plain[i].name in waiting]
    nameless = [draft for draft in rest if draft.kernel.kind == "generated"]
    for index, draft in zip(reused, nameless, strict=True) if len(reused) == len(nameless) else ():
        owners[index] = draft
    calls = _library_calls([i for i, owner in enumerate(owners) if owner is None], plain)
    for is_copy in (False, True):
        wanted = [d for d in rest if d.kernel.kind == ("copy" if is_copy else "library")]
        seen = [call for call in calls if bool(_COPY.match(plain[call[-1]].name)) == is_copy]
        # If the counts differ, order proves nothing.
        for draft, call in zip(wanted, seen, strict=True) if len(wanted) == len(seen) else ():
            for index in call:
                owners[index] = draft
    return _one_for_each(plain, owners)


def _library_calls(indexes: list[int], plain: Sequence[Launch]) -> list[list[int]]:
    calls: list[list[int]] = []
    for index in indexes:
        follows = bool(calls) and calls[-1][-1] == index - 1
        prepared = _PREPARES.search(plain[index - 1].name)
        if follows and (prepared or _FINISHES.search(plain[index].name)):
            calls[-1].append(index)
        else:
            calls.append([index])
    return calls


def _one_for_each(plain: Sequence[Launch], owners: Sequence[Draft | None]) -> Findings:
    main: dict[Draft, int] = {}
    for index in sorted(range(len(plain)), key=lambda i: _prominence(plain[i])):
        if owner := owners[index]:
            main[owner] = index
    findings = Findings()
    for index, (launch, owner) in enumerate(zip(plain, owners, strict=True)):
        draft = owner if owner and main[owner] == index else _further_launch(launch, owner)
        draft.kernel.launch, draft.kernel.time_ms = launch.name, launch.milliseconds
        if draft.kernel.kind == "library" and draft.kernel.library in (None, "ATen", "cuBLAS"):
            draft.kernel.library = library_of(launch.name) or draft.kernel.library
        findings.drafts.append(draft)
    if unknown := owners.count(None):
        findings.notes.append(f"no op is known for {unknown} of {len(plain)} launches")
    return findings


def _prominence(launch: Launch) -> tuple[bool, float]:
    is_helper = any(mark.search(launch.name) for mark in (_COPY, _PREPARES, _FINISHES))
    return not is_helper, launch.milliseconds


def _further_launch(launch: Launch, owner: Draft | None) -> Draft:
    kernel = Kernel(
        name=_short(launch.name), kind="copy" if _COPY.match(launch.name) else "library"
    )
    if owner is None:
        return Draft(kernel)
    kernel = replace(
        kernel,
        library=None if kernel.kind == "copy" else owner.kernel.library,
        outside_graphs=owner.kernel.outside_graphs,
        backward=owner.kernel.backward,
    )
    return Draft(kernel, serves=owner.computes or owner.serves, part_of=owner)


def _short(launch: str) -> str:
    """A C++ signature without its return type, scopes and arguments."""
    name = launch.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].rpartition("::")[2].strip() or launch
