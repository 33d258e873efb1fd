"""Times some lines in a process of their own, as a user would, with no crosspath worker.

The lines are given `model`, `args` and `kwargs`, and define `fast`. Making an `Alone` starts its
compile, so that several can compile side by side before any is timed.
"""

import json
import subprocess
import sys
import tempfile
import time

_ROUNDS = 9


class Alone:
    def __init__(self, model: str, device: str, dtype: str | None, lines: str) -> None:
        job = json.dumps([model, device, dtype, lines])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, __file__, job], **pipes)
        self._is_ready = False

    def wait_until_ready(self) -> None:
        self._is_ready = self._is_ready or "ready\n" in self._process.stdout

    def round(self) -> list[float]:
        """Each call's milliseconds, or none if the lines failed."""
        self.wait_until_ready()
        if not self._is_ready or self._process.poll() is not None:
            return []
        print("go", file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or "[]")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def in_turns(*processes: Alone) -> list[list[list[float]]]:
    """The rounds of each. They take turns, so that the machine's drift falls on all, and end."""
    for each in processes:
        each.wait_until_ready()
    rounds = [[each.round() for each in processes] for _ in range(_ROUNDS)]
    for each in processes:
        each.close()
    return [list(own) for own in zip(*rounds, strict=True)]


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
    for _ in sys.stdin:
        calls_for(0.02)
        print(json.dumps(calls_for(0.06)), flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
