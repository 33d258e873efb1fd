"""How often `diff` finds a change where there is none, and whether it finds planted ones."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import crosspath

MODEL = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(256, 256)

    def forward(self, x):
        for _ in range({layers}):
            x = self.proj(x).relu() + x
        {extra}
        return x


def build(batch=64):
    return Net().eval(), (torch.randn(batch, 256),)
"""
VERSIONS = {
    "same": MODEL.format(layers=10, extra="pass"),
    # A fifth more of the same work, on every path.
    "slower": MODEL.format(layers=12, extra="pass"),
    "op": MODEL.format(layers=10, extra="x = x.sin()"),
    "break": MODEL.format(layers=10, extra="print(end='')"),
}


def store(
    folder: Path, batch: int, version: str, label: object, python: str = sys.executable
) -> Path:
    out = folder / f"{version}-{label}"
    if not (out / "run.json").exists():
        (folder / "net.py").write_text(VERSIONS[version])
        flags = ["--paths", "eager,inductor", "--device", "cpu", "--jobs", "1", "--threads", "1"]
        flags += ["--set", f"batch={batch}"]
        command = [python, "-B", "-m", "crosspath", "run", "net.py", *flags, "--out", out.name]
        subprocess.run([*command, "--quiet"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return out


def kinds(before: Path, after: Path) -> set[tuple[str, str]]:
    rows = crosspath.diff(before, after).results
    return {(row.path, change.kind) for row in rows for change in row.changes}


def count(what: str, outcomes: Sequence[bool]) -> None:
    print(f"{what}: {sum(outcomes)} of {len(outcomes)}")


def measure(folder: Path, batch: int, tries: int, other_python: str | None) -> None:
    stored = partial(store, folder, batch)
    same, slower = [stored("same", 0)], []
    for index in range(tries):
        same.append(stored("same", index + 1))
        slower.append(stored("slower", index + 1))
    added_op, added_break = stored("op", 0), stored("break", 0)
    other = stored("same", "other", other_python) if other_python else None

    count("nothing found, run after run", [not kinds(*pair) for pair in itertools.pairwise(same)])
    count("nothing found, any two", [not kinds(*p) for p in itertools.combinations(same, 2)])
    for how, pairs in (
        ("run after run", zip(same[1:], slower, strict=True)),
        ("any two", itertools.product(same, slower)),
    ):
        results = [crosspath.diff(*pair).results for pair in pairs]
        found = [[any(c.kind == "slower" for c in row.changes) for row in r] for r in results]
        count(f"20% slow-down found, {how}", [any(paths) for paths in found])
        count("  on both paths", [all(paths) for paths in found])
        missed = [rows for rows, paths in zip(results, found, strict=True) if not any(paths)]
        count("  misses called unclear", [any(row.unclear for row in rows) for rows in missed])
    count("added op found", [("eager", "kernel-appeared") in kinds(s, added_op) for s in same])
    count("added break found", [("inductor", "new-break") in kinds(s, added_break) for s in same])
    if other:
        print(f"\n{crosspath.diff(other, same[-1])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=10)
    parser.add_argument("--batch", type=int, default=64, help="a larger one makes a call longer")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and use those already there")
    parser.add_argument("--other-python", help="an interpreter with another torch, to diff against")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        measure(folder, flags.batch, flags.tries, flags.other_python)


if __name__ == "__main__":
    main()
