"""How often two identical paths tie, and how often one that is 15% slower is called slower."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import crosspath

SLOWED_PATH = """
import time
from crosspath.paths.eager import Eager

class Slowed(Eager):
    def call(self, bound):
        start = time.perf_counter()
        raw = super().call(bound)
        end = start + 1.15 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return raw

def prepare(workload, target):
    return Slowed(workload, target, workload.module)
"""


def install_slowed_path(folder: Path) -> None:
    (folder / "slowed_path.py").write_text(SLOWED_PATH)
    metadata = folder / "slowed_path-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: slowed-path\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[crosspath.paths]\nslowed = slowed_path\n")
    sys.path.append(str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=10)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        install_slowed_path(Path(folder))
        for paths in ("eager,eager", "eager,slowed"):
            rows = [
                crosspath.run(
                    flags.model, paths=paths, device=flags.device, progress=False
                ).results[1]
                for _ in range(flags.runs)
            ]
            speeds = " ".join(f"{row.speedup.median:.2f}" for row in rows)
            print(f"{paths}: {dict(Counter(row.versus_eager for row in rows))}; speeds {speeds}")


if __name__ == "__main__":
    main()
