"""What `crosspath watch` adds to a steady training step, and to memory over many steps.

    python benchmarks/watch_cost.py [--device cuda] [--pairs 3] [--steps 100000]

A watched and an unwatched process take turns at short bursts, so that drift cancels. The step is
tiny and has a graph break, which is the worst case for any cost per call.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BURST, ROUNDS = 100, 40


def program(device: str, backend: str) -> None:
    """For each count that it reads, takes that many steps, and prints their time and its memory."""
    import psutil
    import torch

    torch.set_num_threads(1)
    weight, x = torch.randn(64, 64, device=device), torch.randn(16, 64, device=device)
    weight.requires_grad_()

    class Loss(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            hidden = (x @ weight).tanh()
            torch._dynamo.graph_break()
            return hidden.square().mean()

    loss_of = torch.compile(Loss(), backend=backend)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            loss_of(x).backward()
            with torch.no_grad():
                weight.sub_(weight.grad, alpha=1e-3)
            weight.grad = None
        weight.sum().item()  # waits for a GPU
        seconds = (time.perf_counter() - start) / int(line)
        print(seconds, psutil.Process().memory_info().rss, flush=True)


def steps(process: "subprocess.Popen[str]", count: int) -> tuple[float, float]:
    assert process.stdin and process.stdout
    print(count, file=process.stdin, flush=True)
    seconds, memory = map(float, process.stdout.readline().split())
    return seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--cost", action="store_true", help="watch with --cost")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        return program(given.device, given.backend)
    plain = [sys.executable, str(Path(__file__).absolute()), "--inside", *sys.argv[1:]]
    ratios = []
    for pair in range(given.pairs):
        with tempfile.TemporaryDirectory() as out:
            watch = [sys.executable, "-m", "crosspath", "watch", "--out", out]
            commands = (plain, [*watch, *["--cost"] * given.cost, "--", *plain])
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            both = [subprocess.Popen(c, stderr=subprocess.DEVNULL, **pipes) for c in commands]
            for process in both:
                steps(process, BURST)
            times: tuple[list[float], list[float]] = ([], [])
            for turn in range(ROUNDS):
                for side in (turn % 2, 1 - turn % 2):
                    times[side].append(steps(both[side], BURST)[0])
            ratios.append(statistics.median(b / a for a, b in zip(*times, strict=True)))
            unwatched, watched = (1e6 * statistics.median(side) for side in times)
            print(f"a step: {unwatched:.1f} us, watched {watched:.1f} us, ratio {ratios[-1]:.3f}")
            if pair == given.pairs - 1 and given.steps:
                before, after = (steps(both[1], count)[1] for count in (1, given.steps))
                logged = sum(f.stat().st_size for f in Path(out).glob("*.json"))
                grown = (after - before) / 1e6
                print(f"{given.steps} more steps: memory {grown:+.2f} MB, run.json {logged} bytes")
            for process in both:
                process.communicate()
    print(f"median ratio of {given.pairs} pairs: {statistics.median(ratios):.3f}")
    return None


if __name__ == "__main__":
    main()
