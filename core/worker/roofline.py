"""Measures what a device can do at best, once, and keeps the figures."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
import torch

from crosspath.base.errors import CrosspathError
from crosspath.base.files import write_atomically
from crosspath.capture.kernels import launches
from crosspath.paths.contract import Target
from crosspath.records.kernels import Roofline
from crosspath.runtime import machine, user_cache

# Well beyond any cache.
_CPU_BUFFER_BYTES, _GPU_BUFFER_BYTES = 1 << 28, 1 << 30
_TRIES = 5
_LONG_ENOUGH_S = 0.1
_LARGEST_MATRIX = 8192


def roofline_of(target: Target, cache: Path | None, keep: bool) -> Roofline:
    file = _file(target, cache)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Roofline)
    measured = Roofline(
        _bandwidth(target.device),
        _matmul_rate(target),
        _smallest_kernel_ms(target.device),
        datetime.now(UTC).isoformat(timespec="seconds"),
    )
    if keep:
        with contextlib.suppress(OSError, CrosspathError):  # then it is measured again next time
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, msgspec.json.encode(measured).decode())
    return measured


def _file(target: Target, cache: Path | None) -> Path:
    on_cpu = target.device.type == "cpu"
    device = (
        f"{machine.cpu_identity()}, {target.threads} threads"
        if on_cpu
        else torch.get_device_module(target.device).get_device_name(target.device)
    )
    key = hashlib.sha256(f"{device} {torch.__version__}".encode()).hexdigest()[:12]
    return (
        (cache or user_cache.home())
        / "roofline"
        / f"{target.device.type}-{target.dtype}-{key}.json"
    )


def _bandwidth(device: torch.device) -> float:
    size = _CPU_BUFFER_BYTES if device.type == "cpu" else _GPU_BUFFER_BYTES
    source, sink = (torch.ones(size // 4, device=device) for _ in range(2))
    in_place, copy = partial(sink.add_, source), partial(sink.copy_, source)
    return max(
        passes * size / _best_seconds(work, device)
        for passes, work in ((1, source.sum), (2, copy), (3, in_place))
    )


def _matmul_rate(target: Target) -> float:
    dtype = getattr(torch, "float32" if target.dtype == "tf32" else target.dtype)
    size, best, seconds = 128, 0.0, 0.0
    while seconds < _LONG_ENOUGH_S and size <= _LARGEST_MATRIX:
        left, right, out = torch.randn(3, size, size, device=target.device).to(dtype)
        seconds = _best_seconds(partial(torch.mm, left, right.T, out=out), target.device)
        size, best = 2 * size, max(best, 2 * size**3 / seconds)
    return best


def _smallest_kernel_ms(device: torch.device) -> float:
    one = torch.ones(1, device=device)
    return 1000 * _best_seconds(one.neg_, device)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Timed as kernels are: by the profiler on a GPU, and by the clock on the CPU."""
    work()
    if device.type != "cpu":

        def waited() -> None:
            work()
            torch.accelerator.synchronize()

        return (launches.on_gpu(waited).milliseconds or 0.0) / 1000
    times = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
