"""Each path's CPU latency against by_hand.py's, in interleaved rounds.

A shared CPU drifts by more than 10% from one minute to the next, so the two sides cannot be timed
one after the other, as against_by_hand.py times them.
"""

from planting import planted
from tabulate import tabulate

import crosspath
from crosspath.base import stats

TWINS = {
    "eager": ["hand:eager"],
    "inductor": ["hand:inductor"],
    "onnx": ["hand:onnx-20", "hand:onnx-23"],
    "xla": ["hand:xla"],
}


def main() -> None:
    twins = [twin for names in TWINS.values() for twin in names]
    with planted("by_hand_path", *twins):
        run = crosspath.run("llama", paths=[*TWINS, *twins], device="cpu", progress=False)
    if not run.passed:
        raise SystemExit(str(run))
    rows, lines = {row.path: row for row in run.results}, []
    for path, names in TWINS.items():
        ours, best = (
            rows[path],
            min((rows[name] for name in names), key=lambda r: r.latency_ms.median),
        )
        ratio = stats.speedup(best.samples_ms, ours.samples_ms, paired=True)
        interval = f"{ratio.median:.2f} ({ratio.low:.2f}–{ratio.high:.2f})"
        lines.append([path, ours.latency_ms.median, best.latency_ms.median, interval])
    print(
        tabulate(lines, ["latency, ms", "crosspath", "by hand", "ratio"], "github", floatfmt=".2f")
    )


if __name__ == "__main__":
    main()
