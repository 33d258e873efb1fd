"""On a GPU the profiler's launches are the list, and what we know of each is matched to them."""

import difflib
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from crosspath.capture.kernel_builder import KernelBuilder, KernelTrace
from crosspath.capture.kernels.launches import Launch
from crosspath.records.kernels import Kernel

_LIBRARIES = {
    "NCCL": r"nccl",
    "cuDNN": r"cudnn|fprop|dgrad|wgrad|nchwToNhwc|nhwcToNchw|implicit_convolve|winograd",
    "ATen": r"at::native|at_cuda_detail|pytorch_flash|fmha_cutlass|at::cuda|softmax_warp",
    "cuBLAS": r"cublas|nvjet|gemm|gemv|splitK|^void dot_kernel|^void reduce_1Block",
}
_COPY = re.compile(r"[Mm]em(cpy|set)|void at::native.*multi_tensor_apply.*Copy")
# Launches that prepare for a library's main kernel, and those that finish after it.
_PREPARES = re.compile(r"^[Mm]emset|nchwToNhwc|[pP]adding|convertTensor|compute_dot_do_o")
_FINISHES = re.compile(r"splitKreduce|nhwcToNchw|reduce_1Block|convert_dq|fmha_reduce")


@dataclass
class _Gap:
    """Drafts and calls, by position, that lie between two stretches that match."""

    builders: list[int]
    calls: list[int]


def library_of(launch: str) -> str | None:
    return next((name for name, mark in _LIBRARIES.items() if re.search(mark, launch)), None)


def by_ranges(
    builders: Sequence[KernelBuilder],
    marked: Sequence[tuple[str, int | None]],
    plain: Sequence[Launch],
) -> KernelTrace:
    """`marked` is a watched call, each launch with its kernel's index. `plain` was not watched."""
    owners: list[KernelBuilder | None] = [None] * len(plain)
    names = [name for name, _ in marked], [launch.name for launch in plain]
    for block in difflib.SequenceMatcher(None, *names, autojunk=False).get_matching_blocks():
        for step in range(block.size):
            index = marked[block.a + step][1]
            owners[block.b + step] = None if index is None else builders[index]
    return _one_for_each(plain, owners)


def by_names(
    builders: Sequence[KernelBuilder], symbols: Sequence[str], plain: Sequence[Launch]
) -> KernelTrace:
    """Generated kernels are known by their symbols, and the rest by their order between those."""
    known = set(symbols)
    calls = _calls(plain, known)
    ran = [_known_as([plain[index].name for index in call], known) for call in calls]
    planned = [
        symbol if builder.kernel.kind == "generated" else builder.kernel.kind
        for builder, symbol in zip(builders, symbols, strict=True)
    ]
    builder_of, gaps = _in_order(planned, ran)
    builder_of |= _out_of_order(gaps, symbols, ran)
    builder_of |= _under_other_names(gaps, planned, ran)
    owners = [
        builders[builder_of[number]] if number in builder_of else None
        for number, call in enumerate(calls)
        for _ in call
    ]
    return _one_for_each(plain, owners)


def _known_as(launches: Sequence[str], symbols: set[str]) -> str:
    """A call's symbol, or else its kind."""
    if launches[0] in symbols:
        return launches[0]
    return "copy" if _COPY.match(launches[-1]) else "library"


def _in_order(planned: Sequence[str], ran: Sequence[str]) -> tuple[dict[int, int], list[_Gap]]:
    """Two runs of library calls match only if equally long; otherwise order proves nothing."""
    ours, theirs = _runs(planned), _runs(ran)
    left, right = ([(token, len(run)) for token, run in side] for side in (ours, theirs))
    matcher = difflib.SequenceMatcher(None, left, right, autojunk=False)
    builder_of: dict[int, int] = {}
    gaps = []
    for change, start, stop, first, last in matcher.get_opcodes():
        wanted = [index for _, run in ours[start:stop] for index in run]
        seen = [index for _, run in theirs[first:last] for index in run]
        if change == "equal":
            builder_of |= zip(seen, wanted, strict=True)
        else:
            gaps.append(_Gap(wanted, seen))
    return builder_of, gaps


def _out_of_order(gaps: list[_Gap], symbols: Sequence[str], ran: Sequence[str]) -> dict[int, int]:
    """Kernels that run side by side may start in any order. Those found leave their gaps."""
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for index in (index for gap in gaps for index in gap.builders):
        waiting[symbols[index]].append(index)
    builder_of = {
        call: waiting[ran[call]].popleft()
        for gap in gaps
        for call in gap.calls
        if waiting[ran[call]]
    }
    found = set(builder_of.values())
    for gap in gaps:
        gap.builders = [index for index in gap.builders if index not in found]
        gap.calls = [call for call in gap.calls if call not in builder_of]
    return builder_of


def _under_other_names(
    gaps: list[_Gap], planned: Sequence[str], ran: Sequence[str]
) -> dict[int, int]:
    """XLA runs identical kernels under the first one's symbol, and some slices as plain copies."""
    return {
        call: index
        for gap in gaps
        if len(gap.builders) == len(gap.calls)
        for index, call in zip(gap.builders, gap.calls, strict=True)
        if (ran[call] == "library") == (planned[index] == "library")
    }


def _runs(tokens: Sequence[str]) -> list[tuple[str, list[int]]]:
    grouped = itertools.groupby(range(len(tokens)), tokens.__getitem__)
    return [(token, list(run)) for token, run in grouped]


def _calls(plain: Sequence[Launch], symbols: set[str]) -> list[list[int]]:
    """The launches, with those of one library call together."""
    calls: list[list[int]] = []
    for index, launch in enumerate(plain):
        before = plain[index - 1].name
        in_library = index and not {before, launch.name} & symbols
        is_a_step = in_library and (_PREPARES.search(before) or _FINISHES.search(launch.name))
        # A long sort runs as NAME, NAME__1, NAME__2 and so on.
        is_a_pass = launch.name not in symbols and launch.name.rpartition("__")[0] in symbols
        if calls and (is_a_step or is_a_pass):
            calls[-1].append(index)
        else:
            calls.append([index])
    return calls


def _one_for_each(plain: Sequence[Launch], owners: Sequence[KernelBuilder | None]) -> KernelTrace:
    main: dict[KernelBuilder, int] = {}
    for index in sorted(range(len(plain)), key=lambda i: _prominence(plain[i])):
        if owner := owners[index]:
            main[owner] = index
    findings = KernelTrace()
    for index, (launch, owner) in enumerate(zip(plain, owners, strict=True)):
        builder = owner if owner and main[owner] == index else _further_launch(launch, owner)
        builder.kernel.launch, builder.kernel.time_ms = launch.name, launch.milliseconds
        if builder.kernel.kind == "library" and builder.kernel.library in (None, "ATen", "cuBLAS"):
            builder.kernel.library = library_of(launch.name) or builder.kernel.library
        findings.builders.append(builder)
    if unknown := owners.count(None):
        findings.notes.append(f"no op is known for {unknown} of {len(plain)} launches")
    return findings


def _prominence(launch: Launch) -> tuple[bool, float]:
    is_helper = any(mark.search(launch.name) for mark in (_COPY, _PREPARES, _FINISHES))
    return not is_helper, launch.milliseconds


def _further_launch(launch: Launch, owner: KernelBuilder | None) -> KernelBuilder:
    kernel = Kernel(
        name=_short(launch.name), kind="copy" if _COPY.match(launch.name) else "library"
    )
    if owner is None:
        return KernelBuilder(kernel)
    is_generated = owner.kernel.kind == "generated" and kernel.kind == "library"
    kernel = replace(
        kernel,
        kind="generated" if is_generated else kernel.kind,
        library=None if kernel.kind == "copy" else owner.kernel.library,
        outside_graphs=owner.kernel.outside_graphs,
        backward=owner.kernel.backward,
    )
    return KernelBuilder(kernel, serves=owner.computes or owner.serves, part_of=owner)


def _short(launch: str) -> str:
    """A C++ signature without its return type, scopes and arguments."""
    name = launch.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].rpartition("::")[2].strip() or launch
