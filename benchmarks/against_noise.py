"""How often `run --against` finds a planted 10% slow-down, and calls the same code a tie."""

import argparse
import contextlib
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tabulate import tabulate

import crosspath

# The slower model does the same step 11 times, where the other does it 10 times.
MODEL = """
import torch

STEPS = {steps}

class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        for _ in range(STEPS):
            x = self.layer(x).tanh()
        return x

def build(rows, width):
    return Net(width).eval(), (torch.randn(rows, width),)
"""
SIZES = {"1ms": {"rows": 32, "width": 256}, "40ms": {"rows": 208, "width": 1024}}


def measure(size: str, steps: int, tries: int, paths: str) -> list[list[object]]:
    Path("net.py").write_text(MODEL.format(steps=steps))
    options = {"against": "HEAD", "params": SIZES[size], "paths": paths, "progress": False}
    runs = [crosspath.run("net.py", **options).results for _ in range(tries)]
    table = []
    for rows in zip(*runs, strict=True):
        said = Counter(
            next((c.kind for c in row.changes if c.kind in ("slower", "faster")), None)
            or ("unclear" if row.unclear else "tie")
            for row in rows
        )
        changes = sorted(row.slowdown.median - 1 for row in rows)
        table.append(
            [
                rows[0].path,
                f"{rows[0].latencies_ms[0].median:.2g}",
                "10% slower" if steps > 10 else "unchanged",
                *(said[kind] for kind in ("slower", "tie", "unclear", "faster")),
                f"{changes[0]:+.1%} to {changes[-1]:+.1%}",
            ]
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=10)
    parser.add_argument("--paths", default="eager")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("net.py").write_text(MODEL.format(steps=10))
        someone = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
        for words in (["init"], ["add", "net.py"], [*someone, "commit", "-m", "Ten steps"]):
            subprocess.run(["git", *words], check=True, capture_output=True)
        rows = [
            row
            for size in given.sizes
            for steps in (11, 10)
            for row in measure(size, steps, given.tries, given.paths)
        ]
    header = ["path", "ms", "model", "slower", "tie", "unclear", "faster", "measured"]
    print(tabulate(rows, header, "github"))


if __name__ == "__main__":
    main()
