"""How a run's time and memory grow with a model's layers. Linear growth keeps each step's slope."""

import argparse
import itertools
import time

from tabulate import tabulate

import crosspath


def measure(layers: int) -> dict[str, float]:
    start = time.perf_counter()
    sizes = {"layers": layers, "dim": 128, "seq": 16}
    rows = crosspath.run("llama-model", params=sizes, jobs=1, device="cpu", progress=False).results
    assert all(row.status == "ok" and row.kernels for row in rows)
    waited = time.perf_counter() - start
    figures = {"all but compiling, s": waited - sum(row.compile_s for row in rows)}
    figures |= {f"{row.path} compile, s": row.compile_s for row in rows[1:]}
    return figures | {f"{row.path} worker, MB": row.worker_peak_bytes / 1e6 for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[3, 15, 30])
    depths = parser.parse_args().layers
    found = {layers: measure(layers) for layers in depths}
    steps = list(itertools.pairwise(depths))
    lines = [
        [name, *(found[layers][name] for layers in depths)]
        + [(found[b][name] - found[a][name]) / (b - a) for a, b in steps]
        for name in found[depths[0]]
    ]
    print(tabulate(lines, ["", *depths, *(f"a layer, {a}-{b}" for a, b in steps)], floatfmt=".2f"))


if __name__ == "__main__":
    main()
