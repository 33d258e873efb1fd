"""Where a watched program's start-up went, and what torch's caches said."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from crosspath.base.text import listing, plural
from crosspath.commands.watch.records import CompileEvent
from crosspath.reports import formatting
from crosspath.reports.document import Block, Heading, Paragraph, Table

PHASES = {
    "dynamo": "Dynamo",
    "aot_autograd": "AOTAutograd",
    "inductor": "Inductor",
    "kernel_compiler": "the C++ or Triton compiler",
    "autotuning": "autotuning",
    "cache": "keys and loading from the cache",
    "cuda_graph": "recording CUDA graphs",
    "backend": "the backend",
}
_SHORTEST_S, _MOST_FUNCTIONS, _MOST_GRAPHS = 0.05, 3, 12


def seconds_by_phase(stalls: Sequence[CompileEvent]) -> dict[str, float]:
    """In words, the longest first."""
    totals: dict[str, float] = defaultdict(float)
    for stall in stalls:
        for phase, seconds in stall.phases.items():
            totals[PHASES.get(phase, phase)] += seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def explanation(stalls: Sequence[CompileEvent]) -> Iterator[Block]:
    phases = [item for item in seconds_by_phase(stalls).items() if item[1] >= _SHORTEST_S]
    if phases:
        said = listing([f"{formatting.seconds(seconds)} in {name}" for name, seconds in phases])
        yield Paragraph(f"Compiling spent {said}.{_slowest_to_trace(stalls)}")
    if any(stall.cache not in (None, "hit") for stall in stalls):
        yield Heading("Caches")
        yield from _caches([stall for stall in stalls if stall.caches])


def _slowest_to_trace(stalls: Sequence[CompileEvent]) -> str:
    totals: dict[str, float] = defaultdict(float)
    for each in (each for stall in stalls for each in stall.traced):
        totals[f"{each.function} ({each.file}:{each.line})"] += each.seconds
    slowest = sorted(totals.items(), key=lambda item: -item[1])[:_MOST_FUNCTIONS]
    said = [f"{name} {formatting.seconds(took)}" for name, took in slowest if took >= _SHORTEST_S]
    return f" Slowest to trace: {', '.join(said)}." if said else ""


def _caches(stalls: Sequence[CompileEvent]) -> Iterator[Block]:
    """A line for each function and outcome, the hits last."""
    counts = Counter(map(_cells, sorted(stalls, key=lambda stall: stall.cache == "hit")))
    lines = [[cells[0], str(count), *cells[1:]] for cells, count in counts.items()]
    header = ("function", "graphs", "AOTAutograd", "Inductor", "why")
    yield Table(header, lines[:_MOST_GRAPHS], "wrllw")
    if rest := lines[_MOST_GRAPHS:]:
        yield Paragraph(f"--format json has {plural(len(rest), 'more line')}.")


def _cells(stall: CompileEvent) -> tuple[str, str, str, str]:
    states: dict[str, str] = {each.cache: each.state for each in stall.caches}
    if states.get("aot_autograd") == "hit":
        states["inductor"] = "hit"
    name = stall.function if stall.phase == "frame" else f"{stall.function}, {stall.phase}"
    first, second = (
        states.get(cache, formatting.MISSING) for cache in ("aot_autograd", "inductor")
    )
    return name, first, second, stall.cache_reason or ""
