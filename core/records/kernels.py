"""One record of a kernel for every compiler. docs/method.md says how each figure is found."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["generated", "library", "copy"]
Limit = Literal["compute", "memory", "launches"]
# From Triton's source down to a chip's own instructions.
STAGES = ("source", "ttir", "ttgir", "llir", "ptx", "sass", "amdgcn")


@dataclass(frozen=True)
class Collective:
    """One exchange between ranks, in one call."""

    kind: str
    """Such as `all-reduce`, `all-gather` or `reduce-scatter`."""
    bytes: int
    """The whole message: for a gather its result, and for a scatter its input."""
    time_ms: float | None = None
    """The median, with the wait for the slowest rank."""
    line: str | None = None


@dataclass(frozen=True)
class Resources:
    """What a Triton kernel takes of the chip."""

    registers: int
    """For each thread, from the binary."""
    spill_bytes: int
    shared_bytes: int
    warps: int
    occupancy: float | None
    """The share of a multiprocessor's warps that these allow. None for an unknown chip."""
    block_sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Argument:
    """What a generated kernel is called with: a tensor, or a whole number."""

    name: str
    """That of the model's input or weight, or of the op whose result it is."""
    dtype: str | None = None
    shape: list[int] = field(default_factory=list)
    stride: list[int] = field(default_factory=list)
    value: int | None = None
    """For a number."""


@dataclass(kw_only=True)
class Kernel:
    number: int = 0
    """Its place in the call, from 1."""
    name: str
    kind: Kind
    library: str | None = None
    """Whose kernel it is, if it is not generated."""
    language: str | None = None
    """`triton`, `cpp`, `hlo` or `onnx`, if there is code to read."""
    ops: list[str] = field(default_factory=list)
    """The ops that it computes."""
    written_as: list[str] = field(default_factory=list)
    """The same as the model has them, if Inductor decomposed any: `silu` for its four ops."""
    lines: list[str] = field(default_factory=list)
    """As FILE:LINE. A kernel that holds no op has the lines that it works for."""
    modules: list[str] = field(default_factory=list)
    """The modules that those ops are in."""
    bytes_read: int | None = None
    """Counted from shapes, as `bytes_written` and `flops` are."""
    bytes_written: int | None = None
    flops: int | None = None
    low_precision: bool | None = None
    """For a matmul, whether it reads an operand of 8 bits or fewer."""
    time_ms: float | None = None
    limit: Limit | None = None
    """Which of the roofline's limits holds it back."""
    share_of_limit: float | None = None
    """The time that this limit allows, over its own."""
    launch: str | None = None
    """The name that the GPU's profiler gives it."""
    part_of: int | None = None
    """For a further launch of one call, the kernel that carries the call's bytes and FLOPs."""
    outside_graphs: bool = False
    """It is an eager op between compiled graphs."""
    backward: bool = False
    """It belongs to the backward pass."""
    resources: Resources | None = None
    arguments: list[Argument] | None = None
    """For one that Inductor generated, unless it takes something else. Only `kernels` has them."""
    digest: str | None = None
    """With them, a hash of its code, by which an extracted file finds its place."""
    files: dict[str, str] = field(default_factory=dict)
    """For each stage, a key of the row's `files`."""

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
    folded: bool = False
    """It depends on no input, and the compiler worked it out ahead."""


@dataclass(frozen=True)
class NotFused:
    """A compiler's own reason for keeping two kernels apart."""

    first: int
    """A kernel's number, as `second` is."""
    second: int
    reason: str


@dataclass(frozen=True)
class Roofline:
    """What a device was measured to do at best."""

    bytes_per_s: float
    flops_per_s: float
    launch_ms: float
    """The time of the smallest possible kernel."""
    measured: str
    """When it was measured."""


@dataclass(frozen=True)
class Holder:
    """The tensors from one line that are alive when a call holds the most."""

    bytes: int
    file: str | None
    line: int | None
    module: str | None
    """For tensors that no line of the model's own made: the module that did."""
    tensors: int
    saved_bytes: int
    """The part that the forward pass saved for the backward pass."""


@dataclass(kw_only=True)
class KernelListing:
    """A path's kernels for one call, in the order in which they run."""

    kernels: list[Kernel] | None = None
    """What one call runs, in order."""
    placed_ops: int | None = None
    """How many of the graph's computing ops are in a known kernel."""
    loose_ops: list[LooseOp] = field(default_factory=list)
    """The other ops."""
    not_fused: list[NotFused] = field(default_factory=list)
    """Inductor's reasons for not fusing."""
    source_lines: dict[str, SourceLine] = field(default_factory=dict)
    """The function and text of each FILE:LINE."""
    files: dict[str, str] = field(default_factory=dict)
    """Code by file name. Only `kernels` stores the stages below the source."""
    peak_holders: list[Holder] | None = None
    """What a call's tensors are for at its peak, the largest first. For eager and `inductor`."""
    kernel_notes: list[str] = field(default_factory=list)
    """Remarks on the list."""


@dataclass(frozen=True)
class KernelCount:
    count: int
    # What was counted, in the plural: "launches", "ops", "nodes".
    unit: str
    # Their time on a GPU, for one call.
    milliseconds: float | None = None
