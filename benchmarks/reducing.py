"""Plants one wrong op in a 12-layer model, for `reduce` or PyTorch's minifier to find."""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from tabulate import tabulate

import crosspath

LAYER = """
class Layer{number}(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x, index):
{body}
"""
STEPS = [
    "h = self.norm(x)",
    "h = h @ torch.softmax(h.mT @ h / 32, -1)",
    "h = self.down(F.gelu(self.up(h)))",
    "h = x + h * torch.sigmoid(h)",
]
REST = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([{layers}])

    def forward(self, x, index):
        for layer in self.layers:
            x = layer(x, index)
        return x

def build():
    return Net().eval(), (torch.randn(16, 32), torch.randint(16, (16, 32)))
"""
RELU_BUG = "cpp.inject_relu_bug_TESTING_ONLY"
# The line that holds the op, what goes above the model, and the compile options. Inductor's fault
# is its own test hook, ONNX's is a real one of the exporter's, and XLA's is a wrong rule.
FAULTS = {
    "inductor": ("h = h.relu()", "", {RELU_BUG: "accuracy"}),
    "onnx": ('h = h.scatter_reduce(0, index, h, "mean")', "", {}),
    "xla": (
        "h = h.atan()",
        "from crosspath.paths.xla import jax_rule\njax_rule('aten::atan')(lambda x: 0.9 * x)\n",
        {},
    ),
}
MINIFY = f"""
import torch, torch._inductor.config as config, net
torch._dynamo.config.repro_after, torch._dynamo.config.repro_level = "aot", 4
config.{RELU_BUG} = "accuracy"
model, inputs = net.build()
with torch.no_grad():
    torch.compile(model)(*inputs)
"""


def write_model(folder: Path, path: str, seed: int) -> int:
    """Returns the planted line's number."""
    draw, (planted, above, _) = random.Random(seed), FAULTS[path]
    faulty, place = draw.randrange(12), draw.randint(1, len(STEPS))
    source = f"import torch\nfrom torch import nn\nfrom torch.nn import functional as F\n{above}"
    for number in range(12):
        steps = [*STEPS[:place], *[planted] * (number == faulty), *STEPS[place:], "return h"]
        source += LAYER.format(number=number, body="\n".join(f"        {s}" for s in steps))
    source += REST.format(layers=", ".join(f"Layer{number}()" for number in range(12)))
    (folder / "net.py").write_text(source)
    return [line.strip() for line in source.splitlines()].index(planted) + 1


def reduce_one(seed: int, cache: str) -> list[object]:
    path = list(FAULTS)[seed % 3]
    with tempfile.TemporaryDirectory() as folder:
        line, start = write_model(Path(folder), path, seed), time.perf_counter()
        options = {"compile_options": FAULTS[path][2], "cache": cache, "threads": 1}
        run = crosspath.reduce(
            Path(folder, "net.py"), paths=path, device="cpu", progress=False, **options
        )
    (row,) = run.results
    found = row.location is not None and row.location.line == line
    sizes = len(row.ops or ()), row.ops_in_model, len((row.script or "").splitlines())
    alone = bool(row.script) and not row.notice("script-passes")
    return [seed, path, found, row.culprit, *sizes, alone, round(time.perf_counter() - start)]


def minify_one(seed: int, cache: str, limit: float) -> list[object]:
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        line = write_model(folder, "inductor", seed)
        variables = os.environ | {"TMPDIR": f"{cache}/tmp", "OMP_NUM_THREADS": "1"}
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
        quiet = {"env": variables, "cwd": folder, "capture_output": True}
        subprocess.run([sys.executable, "-c", MINIFY], **quiet)
        try:
            for launcher in folder.rglob("minifier_launcher.py"):
                subprocess.run([sys.executable, launcher], timeout=limit, **quiet)
        except subprocess.TimeoutExpired:
            return [seed, "no answer in time", None, None, round(time.perf_counter() - start)]
        script = next((file.read_text() for file in folder.rglob("repro.py")), "")
    ops = re.findall(r"= torch\.ops\.\w+\.(\w+)", script)
    said = " ".join(ops[:6]) or "no script"
    return [
        seed,
        said,
        len(script.splitlines()),
        f"net.py:{line}" in script,
        round(time.perf_counter() - start),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), metavar=("FROM", "TO"))
    parser.add_argument("--minifier", action="store_true", help="run that on the Inductor ones")
    parser.add_argument("--limit", type=float, default=300, help="seconds for the minifier")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cache", help="default: an empty one, which all the runs share")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty, ThreadPoolExecutor(given.jobs) as pool:
        cache, seeds = given.cache or empty, range(*given.seeds)
        Path(cache, "tmp").mkdir(exist_ok=True)
        if given.minifier:
            rows = list(
                pool.map(
                    lambda seed: minify_one(seed, cache, given.limit),
                    (s for s in seeds if s % 3 == 0),
                )
            )
            print(
                tabulate(rows, ["seed", "ops left", "lines", "names the line", "seconds"], "github")
            )
            return
        rows = list(pool.map(lambda seed: reduce_one(seed, cache), seeds))
    header = [
        "seed",
        "path",
        "line found",
        "culprit",
        "ops",
        "of",
        "lines",
        "stands alone",
        "seconds",
    ]
    print(tabulate(rows, header, "github"))
    found, seconds = sum(row[2] for row in rows), median(row[-1] for row in rows)
    print(f"\n{found} of {len(rows)}; median {seconds} s")


if __name__ == "__main__":
    main()
