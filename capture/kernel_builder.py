"""Kernels as a reader finds them, and their way into the stored records."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from crosspath.base.frames import file_and_line
from crosspath.capture.sites import site_at
from crosspath.records.kernels import Collective, Holder, Kernel, LooseOp, NotFused, SourceLine
from crosspath.records.measurements import KernelList

_SUFFIXES = {"triton": "py", "cpp": "cpp", "hlo": "hlo", "onnx": "txt"}
_LONGEST_FILE_NAME = 100


@dataclass(frozen=True)
class SourceOp:
    """An op, and where in the model it comes from."""

    op: str
    site: tuple[str, int] | None = None
    module: str | None = None
    # If it is a part of an op that was decomposed: that op, and which call of it.
    part_of: tuple[str, str] | None = None

    @property
    def line(self) -> str | None:
        return self.site and file_and_line(self.site)


@dataclass(eq=False)
class KernelBuilder:
    kernel: Kernel
    computes: list[SourceOp] = field(default_factory=list)
    # For a kernel that computes no op, such as a change of layout: the ops that it is there for.
    serves: list[SourceOp] = field(default_factory=list)
    # Text by stage.
    code: dict[str, str] = field(default_factory=dict)
    part_of: "KernelBuilder | None" = None
    # The kind and the bytes of each collective that it makes.
    exchanges: list[tuple[str, int]] = field(default_factory=list)
    # For a generated kernel: the op whose result it writes to each argument, by position.
    writes: dict[int, SourceOp] = field(default_factory=dict)

    def copy(self) -> "KernelBuilder":
        return replace(self, kernel=replace(self.kernel))


@dataclass
class PlacedOps:
    """Kernels, and what became of each op of the graph."""

    builders: list[KernelBuilder] = field(default_factory=list)
    placed: int = 0
    unplaced: list[SourceOp] = field(default_factory=list)
    folded: list[SourceOp] = field(default_factory=list)


@dataclass
class KernelTrace(PlacedOps):
    not_fused: list[tuple[KernelBuilder, KernelBuilder, str]] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    holders: list[Holder] | None = None

    def listing(self) -> KernelList:
        numbers = {builder: number for number, builder in enumerate(self.builders, 1)}
        files = dict(self.files)
        kernels = [_finish(builder, numbers, files) for builder in self.builders]
        loose = [(o, False) for o in self.unplaced] + [(o, True) for o in self.folded]
        origins = [o for builder in self.builders for o in builder.computes or builder.serves]
        collectives = [
            Collective(kind, size, kernel.time_ms, _first_in_a_file(kernel.lines))
            for builder, kernel in zip(self.builders, kernels, strict=True)
            for kind, size in builder.exchanges
            if builder.part_of is None
        ]
        return KernelList(
            kernels=kernels,
            placed_ops=self.placed,
            loose_ops=[LooseOp(o.op, o.line, o.module, folded) for o, folded in loose],
            not_fused=[
                NotFused(numbers[first], numbers[second], reason)
                for first, second, reason in self.not_fused
                if first in numbers and second in numbers
            ],
            source_lines=_source_lines([*origins, *self.unplaced, *self.folded]),
            files=files,
            peak_holders=self.holders,
            kernel_notes=self.notes,
            collectives=collectives or None,
        )


def _finish(
    builder: KernelBuilder, numbers: dict[KernelBuilder, int], files: dict[str, str]
) -> Kernel:
    origins = builder.computes or builder.serves
    suffix = _SUFFIXES.get(builder.kernel.language or "", "txt")
    return replace(
        builder.kernel,
        number=numbers[builder],
        ops=[origin.op for origin in builder.computes],
        written_as=_as_written(builder.computes),
        lines=_distinct(origin.line for origin in origins),
        modules=_distinct(origin.module for origin in origins),
        part_of=numbers.get(builder.part_of) if builder.part_of else None,
        files={
            stage: _file_for(
                builder.kernel.name, suffix if stage == "source" else stage, text, files
            )
            for stage, text in builder.code.items()
        },
    )


def _as_written(origins: Sequence[SourceOp]) -> list[str]:
    calls = dict.fromkeys(each.part_of or (each.op, str(n)) for n, each in enumerate(origins))
    return [op for op, _ in calls] if any(each.part_of for each in origins) else []


def _first_in_a_file(lines: list[str]) -> str | None:
    """A model made of torch's own modules has no line, and export then names code of its own."""
    return next((line for line in lines if not line.startswith("<")), None)


def _distinct(values: Iterable[str | None]) -> list[str]:
    return [value for value in dict.fromkeys(values) if value is not None]


def _file_for(name: str, suffix: str, text: str, files: dict[str, str]) -> str:
    """A kernel that runs twice has one file. Two kernels of one name have one each."""
    stem = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._")[-_LONGEST_FILE_NAME:]
    file, copies = f"{stem or 'kernel'}.{suffix}", 1
    while files.setdefault(file, text) != text:
        copies += 1
        file = f"{stem}-{copies}.{suffix}"
    return file


def _source_lines(origins: Sequence[SourceOp]) -> dict[str, SourceLine]:
    found = {}
    for origin in origins:
        if origin.site and origin.line and origin.line not in found:
            site = site_at(*origin.site, "")
            found[origin.line] = SourceLine(site.function, site.source)
    return found


@dataclass(frozen=True)
class Binary:
    """Triton's cache folder for one kernel, and the block sizes that it was built with."""

    folder: Path
    block_sizes: dict[str, int]
