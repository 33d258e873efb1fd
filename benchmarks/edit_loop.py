"""Seconds to the table, from a machine's second run on, beside another installation's."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from tabulate import tabulate

COMMANDS = ("run llama", "kernels llama --paths inductor")


def seconds(python: str, command: str, home: str) -> float:
    variables = os.environ | {"XDG_CACHE_HOME": home, "CROSSPATH_CACHE": ""}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        words = [python, "-m", "crosspath", *command.split()]
        subprocess.run(words, cwd=folder, env=variables, check=True, capture_output=True)
        return time.perf_counter() - start


def measure(command: str, other: str, repeats: int) -> list[object]:
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        first, *rest = (
            (seconds(other, command, theirs), seconds(sys.executable, command, ours))
            for _ in range(1 + repeats)
        )
    before, after = map(median, zip(*rest, strict=True))
    return [command, before, first[1], after, after / before]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with the other crosspath installed")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    rows = [measure(command, given.python, given.repeats) for command in COMMANDS]
    header = ["command", "other, s", "first run, s", "later runs, s", "ratio"]
    print(tabulate(rows, header, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
