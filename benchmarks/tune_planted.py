"""How often `tune` chooses a path that is fast and wrong, or one that only matches the default."""

import argparse
from collections import Counter

from planting import planted

from crosspath.commands.tune.command import tune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="rmsnorm")
    parser.add_argument("--runs", type=int, default=10)
    flags = parser.parse_args()
    chosen = Counter[str]()
    with planted("wrong_path", "fast-and-wrong"), planted("plain_compile_path", "twin"):
        for _ in range(flags.runs):
            run = tune(flags.model, paths="fast-and-wrong,twin", threads=1, progress=False)
            rows = {row.path: row for row in run.results}
            winner = next(path for path, row in rows.items() if row.chosen)
            chosen[winner] += 1
            status, ratio = rows["fast-and-wrong"].status, rows["twin"].speedup_over_default
            print(
                f"{winner}; fast-and-wrong is {status}, twin is at {ratio.median:.2f}×", flush=True
            )
    print(f"chosen: {dict(chosen)}")


if __name__ == "__main__":
    main()
