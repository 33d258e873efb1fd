"""Checks the kernel lists of the reference blocks against what can be known apart from them.

For each path: the list's length against `run`'s own count, and the share of ops that are placed.
On a GPU also: the kernels that `--target` generates against those of the real compile.
"""

import argparse
import difflib
from concurrent.futures import ThreadPoolExecutor

from tabulate import tabulate

import crosspath

BLOCKS = [block.name for block in crosspath.list_models() if not block.preset_of]


def outline(row) -> list[str]:
    """Kinds and ops, without a library call's further launches."""
    return [f"{k.kind}: {' '.join(k.ops)}" for k in row.kernels if not k.part_of]


def check(block: str, flags: argparse.Namespace) -> list[list[object]]:
    options = {"dtype": flags.dtype, "progress": False}
    out = flags.out and f"{flags.out}/{block}"
    lines = []
    for row in crosspath.fusion(block, paths=flags.paths, out=out, **options).results:
        if row.kernels is None:
            lines.append([block, row.path, row.reason or row.missing["kernels"]])
            continue
        folded = sum(op.folded for op in row.loose_ops)
        placed = f"{row.placed_ops} of {row.placed_ops + len(row.loose_ops) - folded}"
        untied = sum(k.bytes_read is None and not k.part_of for k in row.kernels)
        line = [block, row.path, len(row.kernels), row.kernel_count, untied, placed, folded]
        if flags.target and row.path == "inductor":
            (offline,) = crosspath.kernels(block, target=flags.target, **options).results
            changes = difflib.ndiff(outline(row), outline(offline)) if offline.kernels else []
            differences = [change for change in changes if change[0] in "+-"]
            line.append(offline.reason or "\n".join(differences) or "the same")
        lines.append(line)
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", nargs="*", default=BLOCKS)
    parser.add_argument("--jobs", type=int, default=1, help="blocks at once; nothing here is timed")
    for flag in ("--paths", "--dtype", "--target", "--out"):
        parser.add_argument(flag)
    flags = parser.parse_args()
    with ThreadPoolExecutor(flags.jobs) as pool:
        lines = [line for of in pool.map(lambda b: check(b, flags), flags.blocks) for line in of]
    header = ["block", "path", "listed", "counted", "untied", "placed", "folded", "--target"]
    print(tabulate(lines, header))


if __name__ == "__main__":
    main()
