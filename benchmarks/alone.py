"""Times some lines in a process of their own, as a user would, with no crosspath worker.

The lines are given `model`, `args` and `kwargs`, and define `fast`. Making an `Alone` starts its
compile, so that several can compile side by side before any is timed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time


class Alone:
    def __init__(self, model: str, device: str, dtype: str | None, lines: str) -> None:
        job = json.dumps([model, device, dtype, lines])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, __file__, job], **pipes)
        self._is_ready = False

    def wait_until_ready(self) -> None:
        self._is_ready = self._is_ready or "ready\n" in self._process.stdout

    def milliseconds(self) -> float | None:
        """None if the lines failed."""
        self.wait_until_ready()
        if not self._is_ready:
            return None
        print("go", file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        self._process.kill()
        self._process.wait()
        return float(answer) if answer else None


def _serve(name: str, device: str, dtype: str | None, lines: str) -> None:
    import contextlib

    import torch

    from crosspath.engine.model_specs import parse_spec
    from crosspath.models.workload import snapshot
    from crosspath.models.workload.loader import ModelLoader

    workload = ModelLoader(parse_spec(name), seed=0).make()
    snapshot.cast(workload, dtype and getattr(torch, dtype), device)
    torch.set_grad_enabled(False)
    given = {"model": workload.module, "args": workload.inputs.args, "torch": torch}
    given["kwargs"] = workload.inputs.kwargs
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(lines, given)
    fast, args, kwargs = given["fast"], given["args"], given["kwargs"]
    wait = given.get("wait") or (lambda _: device == "cpu" or torch.cuda.synchronize())

    def calls_for(seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            wait(fast(*args, **kwargs))
            times.append(1000 * (time.perf_counter() - start))
        return times

    calls_for(0)
    print("ready", flush=True)
    input()
    calls_for(0.1)
    print(statistics.median(calls_for(0.6)), flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
