"""How often two identical paths tie, and how often one that is 15% slower is called slower."""

import argparse
from collections import Counter

from planting import planted

import crosspath


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=10)
    flags = parser.parse_args()
    with planted("slowed_path", "slowed"):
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
