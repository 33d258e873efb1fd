"""`kernels --show`: a kernel's code, beside the model's lines that it came from."""

import re
from dataclasses import replace

from crosspath.base.errors import CrosspathError
from crosspath.base.text import listing
from crosspath.records.kernels import STAGES, Kernel
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.reports import formatting, kernel_format
from crosspath.reports.document import Block, Bullets, Code, Heading, Paragraph, Table

# What --show takes besides a kernel, and the files that each stands for.
_WHOLES = {"wrapper": r"wrapper-\d+\.py", "graph": r"graph-\d+\.fx|module\.hlo|optimised\.txt"}
_LEXERS = {"py": "python", "fx": "python", "cpp": "cpp", "llir": "llvm", "ptx": "ptx"}
_LEXERS |= {"amdgcn": "amdgpu", "hlo": "llvm", "ttir": "llvm", "ttgir": "llvm"}
_ASSEMBLY_LINES = 16


def narrowed(run: Run, wanted: str) -> Run:
    """The run with only the kernels that `wanted` names."""
    rows = [
        replace(row, listing=replace(row.listing, kernels=_named(row, wanted)))
        for row in run.results
        if getattr(row, "kernels", None) is not None
    ]
    if rows and wanted not in _WHOLES and not any(row.kernels for row in rows):
        most = max(len(row.kernels or ()) for row in run.results)
        raise CrosspathError(
            f"no kernel matches {wanted!r}.",
            f"Give a number from 1 to {most}, part of a name, FILE:LINE, wrapper, graph or all.",
        )
    return replace(run, results=rows) if rows else run


def page(run: Run, wanted: str, stage: str) -> list[Block]:
    blocks: list[Block] = []
    for title, rows in formatting.by_workload(run.results).items():
        for row in rows:
            marks = row.notes if row.generated_only else []
            problem = [] if row.status == "ok" else [formatting.problem(row)]
            blocks += [Heading(f"{title}: {row.path}"), Bullets([*problem, *marks])]
            for name in row.files:
                if wanted in _WHOLES and re.fullmatch(_WHOLES[wanted], name):
                    blocks += [Paragraph(name), _code(row, name)]
            for kernel in row.kernels or ():
                if wanted != "all" or stage in kernel.files:
                    blocks += [*_about(row, kernel), _stage(row, kernel, stage)]
    needs_code = stage != "source" or wanted in (*_WHOLES, "all")
    if needs_code and not any(isinstance(block, Code) for block in blocks):
        raise _nothing_to_show(run, wanted, stage)
    return blocks


def first_kernel(row: RunResult) -> list[Block]:
    """Its source without Inductor's preamble, and how its assembly starts."""
    kernel = next(
        (k for k in row.listing.kernels or () if k.language == "triton" and k.files), None
    )
    if kernel is None:
        return []
    source = row.listing.files[kernel.files["source"]]
    blocks = [*_about(row, kernel), Code(kernel_format.without_preamble(source), "python")]
    for stage in (stage for stage in ("sass", "amdgcn") if stage in kernel.files):
        lines = row.listing.files[kernel.files[stage]].splitlines()
        instructions = [line for line in lines if re.match(r"/\*\w+\*/|\s+[a-z]+_\w+ ", line)]
        blocks += [
            Paragraph(f"Its {stage} has {len(instructions)} instructions, and begins:"),
            Code("\n".join(instructions[:_ASSEMBLY_LINES]), _LEXERS.get(stage, "text")),
        ]
    return blocks


def _named(row: RunResult, wanted: str) -> list[Kernel]:
    kernels = row.listing.kernels or []
    if wanted == "all" or wanted in _WHOLES:
        return kernels if wanted == "all" else []
    if wanted.isdecimal():
        return [kernel for kernel in kernels if kernel.number == int(wanted)]
    if re.search(r":\d+$", wanted):
        ending = wanted if wanted.startswith(":") else f"/{wanted.removeprefix('./')}"
        return [k for k in kernels if any(f"/{line}".endswith(ending) for line in k.lines)]
    exact = [kernel for kernel in kernels if kernel.name == wanted]
    return exact or [kernel for kernel in kernels if wanted in kernel.name]


def facts(kernel: Kernel) -> list[str]:
    said = [
        f"computes {kernel_format.computes(kernel)}"
        if kernel.ops
        else "computes no op of the model's"
    ]
    if kernel.bytes_moved is not None:
        said.append(f"reads {formatting.size(kernel.bytes_read)}")
        said.append(f"writes {formatting.size(kernel.bytes_written)}")
    if kernel.time_ms is not None:
        said.append(f"takes {kernel_format.microseconds(kernel.time_ms)} µs")
    if used := kernel.resources:
        said.append(f"uses {used.warps} warps and {used.registers} registers a thread")
    return said


def _about(row: RunResult, kernel: Kernel) -> list[Block]:
    lines = [
        [kernel_format.places([at]), row.listing.source_lines[at].text]
        for at in kernel.lines
        if at in row.listing.source_lines
    ]
    about = Paragraph(f"Kernel {kernel.number}, {kernel.name}, {listing(facts(kernel))}.")
    return [about, Table(("from", "source"), lines, "lw")] if lines else [about]


def _stage(row: RunResult, kernel: Kernel, stage: str) -> Block:
    if stage in kernel.files:
        return _code(row, kernel.files[stage])
    if kernel.files:
        return Paragraph(f"It has no {stage}, only {listing(list(kernel.files))}.")
    inside = f"{kernel.library}'s own code" if kernel.library else "a plain copy"
    launch = f" It is launched as {kernel.launch}." if kernel.launch else ""
    return Paragraph(f"This is {inside}, so there is nothing generated to read.{launch}")


def _code(row: RunResult, name: str) -> Code:
    return Code(row.listing.files[name], _LEXERS.get(name.rpartition(".")[2], "text"))


def _nothing_to_show(run: Run, wanted: str, stage: str) -> CrosspathError:
    held = {name for row in run.results for k in row.kernels or () for name in k.files}
    fix = f"They have: {', '.join(s for s in STAGES if s in held)}. " if held else ""
    if stage != "source" and held <= {"source"}:
        fix += "Only Triton has stages: run `crosspath kernels MODEL`, on a GPU or with --target."
    what = wanted if wanted in _WHOLES else stage
    return CrosspathError(f"these kernels have no {what}.", fix or "Try --paths inductor.")
