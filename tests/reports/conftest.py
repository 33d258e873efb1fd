from dataclasses import replace
from pathlib import Path

import pytest

from crosspath import load
from crosspath.records.kernels import SourceLine

DATA = Path(__file__).parent.parent / "data"


@pytest.fixture
def stored():
    return lambda name: load(DATA / "runs" / f"{name}.json")


@pytest.fixture
def every_kind(stored):
    """Kernels, shapes, breaks and portability."""
    shapes = load(DATA / "shapes-format-1.json")
    return [stored("h200-fusion"), shapes, stored("cpu-breaks"), stored("cpu-portability")]


@pytest.fixture
def hostile_text():
    return '=1+1 </script><img src="x.png" onerror="alert(1)"> | [red] <!-- {{ 7*7 }}'


@pytest.fixture
def hostile(every_kind, hostile_text, stored):
    """Those runs and the other commands', with markup in names, source, code and errors."""
    text = hostile_text
    kernels, shapes, breaks, portability = every_kind
    for run in every_kind:
        run.environment["hardware"]["cpu"] = text
        for row in run.results:
            row.model, row.warnings = text, [text]
        run.results[-1].status, run.results[-1].reason = "failed", text
    for row in kernels.results:
        row.source_lines = dict.fromkeys(row.source_lines, SourceLine(text, text))
        row.files = dict.fromkeys(row.files, text)
        for kernel in row.kernels:
            kernel.name, kernel.ops = text, [text]
    for step in shapes.results[0].steps:
        step.label = step.guard = text
    found = breaks.results[0]
    found.breaks = [replace(site, source=text, message=text) for site in found.breaks]
    portability.results[0].answers[0].evidence = [text]
    others = [stored(f"cpu-{name}") for name in ("tune", "generate", "watch", "export")]
    for row in (row for run in others for row in run.results):
        row.model, row.warnings = text, [text]
    for run in (*every_kind, *others):
        run.verdicts = []
    return [*every_kind, *others]
