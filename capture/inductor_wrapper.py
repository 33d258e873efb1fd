"""Inductor's generated wrapper, read back with the notes that crosspath wrote into it."""

import re
from dataclasses import dataclass, field, replace

import msgspec

from crosspath.base.errors import NotMeasured
from crosspath.capture.kernel_builder import KernelBuilder, KernelTrace, PlacedOps, SourceOp
from crosspath.capture.kernel_sources import kernel_digest, kernel_sources

BEGIN, END, _NOTES = "# crosspath begin ", "# crosspath end", "\n# crosspath notes "
# These differ from run to run, and would spoil a diff.
_UNSTABLE = re.compile(r"^\s*# (crosspath |kernel path:|AOT ID:).*\n?", re.MULTILINE)


@dataclass
class GraphAnnotations(PlacedOps):
    not_fused: list[tuple[int, int, str]] = field(default_factory=list)
    graph: str = ""
    failure: str | None = None

    def as_comment(self) -> str:
        return f"{_NOTES}{msgspec.json.encode(self).hex()}\n"


class Wrapper:
    def __init__(self, source: str) -> None:
        code, marker, written = source.rpartition(_NOTES)
        if not marker:
            raise NotMeasured("Inductor's wrapper holds no notes, as happens with cpp_wrapper")
        self.notes = msgspec.json.decode(bytes.fromhex(written), type=GraphAnnotations)
        if self.notes.failure:
            raise NotMeasured(f"Inductor's schedule could not be read: {self.notes.failure}")
        self.code = _UNSTABLE.sub("", code)
        self.sources = kernel_sources(code)
        self._index_at: dict[int, int] = {}
        self._latest: dict[int, KernelBuilder] = {}
        inside: list[int] = []
        for number, line in enumerate(code.split("\n"), 1):
            if line.strip().startswith(BEGIN):
                inside.append(int(line.strip().removeprefix(BEGIN)))
            elif line.strip() == END:
                inside.pop()
            elif inside:
                self._index_at[number] = inside[-1]

    def builder_at(self, line: int, module: str) -> KernelBuilder | None:
        index = self._index_at.get(line)
        return None if index is None else self.builder(index, module)

    def builder(self, index: int, module: str = "") -> KernelBuilder:
        """`module` is the one that Dynamo traced, from which the graph names the others."""
        builder = self._latest[index] = self.notes.builders[index].copy()
        builder.computes = _within(module, builder.computes)
        builder.serves = _within(module, builder.serves)
        writes = builder.writes
        builder.writes = dict(zip(writes, _within(module, list(writes.values())), strict=True))
        if source := self.sources.get(builder.kernel.name):
            builder.code, builder.kernel.digest = {"source": source}, kernel_digest(source)
        return builder

    def all_builders(self) -> list[KernelBuilder]:
        return [self.builder(index) for index in range(len(self.notes.builders))]

    def add_to(self, findings: KernelTrace, number: int) -> None:
        findings.placed += self.notes.placed
        findings.unplaced += self.notes.unplaced
        findings.folded += self.notes.folded
        findings.not_fused += [
            (self._latest[first], self._latest[second], reason)
            for first, second, reason in self.notes.not_fused
            if first in self._latest and second in self._latest
        ]
        findings.files[f"wrapper-{number}.py"] = self.code
        findings.files[f"graph-{number}.fx"] = self.notes.graph


def _within(module: str, origins: list[SourceOp]) -> list[SourceOp]:
    return [replace(o, module=".".join(filter(None, [module, o.module]))) for o in origins]
