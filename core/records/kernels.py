"""One record of a kernel for every compiler. docs/kernels.md says how each figure is found."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["generated", "library", "copy"]
Limit = Literal["compute", "memory", "launches"]
# From Triton's source down to a chip's own instructions.
STAGES = ("source", "ttir", "ttgir", "llir", "ptx", "sass", "amdgcn")


@dataclass(frozen=True)
class Collective:
    """One exchange between ranks, in one call."""

    # "all-reduce", "all-gather", "reduce-scatter", …
    kind: str
    # The whole message: for a gather its result, and for a scatter its input.
    bytes: int
    time_ms: float | None = None
    line: str | None = None


@dataclass(frozen=True)
class Resources:
    """What a Triton kernel takes of the chip."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    warps: int
    # The share of a multiprocessor's warps that these allow; None for a chip that we do not know.
    occupancy: float | None
    block_sizes: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class Kernel:
    number: int = 0
    name: str
    kind: Kind
    library: str | None = None
    # "triton", "cpp", "hlo" or "onnx", if there is code to read.
    language: str | None = None
    ops: list[str] = field(default_factory=list)
    # As FILE:LINE. A kernel that holds no op has the lines that it works for.
    lines: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    bytes_read: int | None = None
    bytes_written: int | None = None
    flops: int | None = None
    # For a matmul, whether it reads an operand of 8 bits or fewer. None for the rest.
    low_precision: bool | None = None
    time_ms: float | None = None
    limit: Limit | None = None
    share_of_limit: float | None = None
    # The name that the GPU's profiler gives it.
    launch: str | None = None
    # For a further launch of one call, the kernel that carries the call's bytes and FLOPs.
    part_of: int | None = None
    outside_graphs: bool = False
    backward: bool = False
    resources: Resources | None = None
    # For each stage, a key of the listing's `files`.
    files: dict[str, str] = field(default_factory=dict)

    @property
    def bytes_moved(self) -> int | None:
        if self.bytes_read is None or self.bytes_written is None:
            return None
        return self.bytes_read + self.bytes_written


@dataclass(frozen=True)
class SourceLine:
    function: str
    text: str


@dataclass(frozen=True)
class LooseOp:
    """An op that no kernel is known to compute."""

    op: str
    line: str | None
    module: str | None = None
    # It depends on no input, and the compiler worked it out ahead.
    folded: bool = False


@dataclass(frozen=True)
class NotFused:
    """A compiler's own reason for keeping two kernels apart."""

    first: int
    second: int
    reason: str


@dataclass(frozen=True)
class Roofline:
    """What a device was measured to do at best."""

    bytes_per_s: float
    flops_per_s: float
    # The time of the smallest possible kernel.
    launch_ms: float
    measured: str


@dataclass(kw_only=True)
class KernelListing:
    """A path's kernels for one call, in the order in which they run."""

    kernels: list[Kernel] | None = None
    # The ops of the path's own graph that compute something and are in a kernel, and the rest.
    placed_ops: int | None = None
    loose_ops: list[LooseOp] = field(default_factory=list)
    not_fused: list[NotFused] = field(default_factory=list)
    source_lines: dict[str, SourceLine] = field(default_factory=dict)
    # Code by file name: kernels, wrappers and graphs.
    files: dict[str, str] = field(default_factory=dict)
    kernel_notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class KernelCount:
    count: int
    # What was counted, in the plural: "launches", "ops", "nodes".
    unit: str
    # Their time on a GPU, for one call.
    milliseconds: float | None = None
