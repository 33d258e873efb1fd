"""`breaks` and `check` against a bare script that traces with Dynamo's eager backend."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tabulate import tabulate

MODEL = """
import torch
from torch import nn

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range({layers})))

    def forward(self, x):
        h = self.layers(x)
        return h / h.abs().max().item()

def build():
    return Net().eval(), (torch.randn(2, 16, 64),)

if __name__ == "__main__":
    module, args = build()
    with torch.no_grad():
        torch.compile(module, backend="eager")(*args)
"""


def seconds(folder: str, *arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    lines, tool = [], ("-m", "crosspath")
    with tempfile.TemporaryDirectory() as folder:
        for layers in (10, 100):
            name = f"net{layers}.py"
            Path(folder, name).write_text(MODEL.format(layers=layers))
            seconds(folder, *tool, "check", name, "--update")
            commands = [(name,), (*tool, "breaks", name, "--device", "cpu"), (*tool, "check", name)]
            times = [[seconds(folder, *command) for command in commands] for _ in range(repeats)]
            lines.append([f"{layers} layers", *map(median, zip(*times, strict=True))])
        lines.append(["added by 10× the layers", *(lines[1][i] - lines[0][i] for i in (1, 2, 3))])
        rows = [[*line, line[2] / line[1], line[3] / line[1]] for line in lines]
        header = ["", "bare script, s", "breaks, s", "check, s", "breaks ratio", "check ratio"]
        print(tabulate(rows, header, "github", floatfmt=".2f"))
        blocks = ("llama", "gpt2", "bert", "vit", "t5", "mlp")
        in_turn = seconds(folder, *tool, "check", *blocks, "--update", "--jobs", "1")
        at_once = seconds(folder, *tool, "check", *blocks)
        print(f"\nSix blocks: {at_once:.1f} s in parallel, {in_turn:.1f} s with --jobs 1.")


if __name__ == "__main__":
    main()
