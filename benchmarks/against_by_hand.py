"""`crosspath run` against by_hand.py: speed of each path, time to the table, and memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

from crosspath.runtime import machine
from crosspath.runtime.pool import ALLOCATOR_SETTINGS

SIZES = {
    "llama": {"dim": 512, "head": 64, "seq": 128},
    "llama-8b": {"dim": 4096, "head": 128, "seq": 2048},
}
Figures = dict[str, dict[str, float]]


def timed(command: list[Any], **environment: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start, json.loads(done.stdout[done.stdout.index("{") :])


def with_crosspath(flags: argparse.Namespace, folder: Path) -> tuple[float, Figures]:
    command = [
        "-m",
        "crosspath",
        "run",
        flags.model,
        "--device",
        flags.device,
        "--dtype",
        flags.dtype,
        "--cold",  # as by_hand.py is
    ]
    command += ["--set", f"seq={flags.seq}"] if flags.seq else []
    seconds, run = timed([*command, "--format", "json", "--out", flags.out or folder / "run"])
    return seconds, {
        row["path"]: {
            "latency_ms": row["latency_ms"]["median"],
            "fastest_ms": min(call for calls in row["samples_ms"] for call in calls),
            "kernel_ms": row["kernel_ms"],
            "peak_bytes": row["worker_peak_bytes"],
        }
        for row in run["results"]
        if row["status"] == "ok"
    }


def by_hand(flags: argparse.Namespace, paths: list[str], folder: Path) -> tuple[float, Figures]:
    sizes = SIZES[flags.model] | ({"seq": flags.seq} if flags.seq else {})
    threads = machine.default_threads()

    def one(path: str, *more: Any) -> tuple[float, dict[str, float]]:
        cold = Path(tempfile.mkdtemp(dir=folder))
        command = [Path(__file__).with_name("by_hand.py"), path, "--folder", folder, *more]
        command += [
            f"--{k}={v}" for k, v in {**sizes, "device": flags.device, "dtype": flags.dtype}.items()
        ]
        return timed(
            command,
            **ALLOCATOR_SETTINGS,
            **dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cold),
            **dict.fromkeys(("OMP_NUM_THREADS", "PJRT_NPROC"), threads),
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
        )

    # Where an expert has two ways, the faster sets the mark, and only its time is counted.
    total, figures = 0.0, {}
    for path in paths:
        tries = [one(path)]
        if path == "xla" and flags.device == "cuda" and flags.dtype != "float32":
            tries.append(one("xla:cudnn"))
        if path == "onnx":
            tries.append(one("onnx", "--opset", 20))
        seconds, figures[path] = min(tries, key=lambda t: t[1].get("kernel_ms", t[1]["latency_ms"]))
        total += seconds
    return total, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seq", type=int)
    parser.add_argument("--repeats", type=int, default=1, help="figures are medians over these")
    parser.add_argument("--out", help="keep crosspath's run here")
    flags = parser.parse_args()
    # Whichever side ran first would otherwise pay for a cold disk and for Python's bytecode.
    imports = "import crosspath.paths.inductor, crosspath.paths.onnx.path, crosspath.paths.xla.path"
    subprocess.run([sys.executable, "-c", imports], check=True)
    ours, theirs = [], []
    for _ in range(flags.repeats):
        with tempfile.TemporaryDirectory() as folder:
            ours.append(with_crosspath(flags, Path(folder)))
            theirs.append(by_hand(flags, list(ours[-1][1]), Path(folder)))

    def line(name: str, a: list[float], b: list[float]) -> list[Any]:
        return [name, median(a), median(b), median(a) / median(b)]

    lines = [line("time to the table, s", [s for s, _ in ours], [s for s, _ in theirs])]
    for key, name, scale in (
        ("kernel_ms", "kernel time, ms", 1),
        ("latency_ms", "latency, ms", 1),
        ("fastest_ms", "fastest call, ms", 1),
        ("peak_bytes", "peak memory, MB", 1e6),
    ):
        for path in (path for path, row in theirs[0][1].items() if key in row):
            sides = ([figures[path][key] / scale for _, figures in side] for side in (ours, theirs))
            lines.append(line(f"{path}: {name}", *sides))
    print(
        tabulate(
            lines,
            ["", "crosspath", "by hand", "ratio"],
            "github",
            floatfmt=("", ".4g", ".4g", ".2f"),
        )
    )


if __name__ == "__main__":
    main()
