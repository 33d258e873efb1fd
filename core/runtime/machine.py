"""What this machine has, found without importing torch."""

import contextlib
import importlib.metadata
import importlib.util
import math
import os
import platform
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import psutil
import pynvml

PACKAGES = (
    "crosspath",
    "torch",
    "triton",
    "onnx",
    "onnxscript",
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-ep-webgpu",
    "jax",
    "jaxlib",
    "transformers",
    "numpy",
)


def allowed_cpus() -> list[int]:
    """The CPUs that we may run on, one of each physical core first."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    first, second = _split_by_core(sorted(os.sched_getaffinity(0)))
    return first + second


def pin_threads(cpus: Collection[int], as_batch: bool = False) -> None:
    """Holds every thread of this process to `cpus`. A batch thread waits its turn on waking."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError, AttributeError):  # it ended, or this is macOS
            os.sched_setaffinity(thread.id, cpus)
            if as_batch:
                os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))


def usable_cores() -> int:
    """How many CPUs can be busy at once: a container's quota can be below the CPU count."""
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    cpus = len(allowed_cpus())
    return min(cpus, math.ceil(int(quota) / int(period))) if quota.isdigit() else cpus


def default_threads() -> int:
    return min(usable_cores(), len(_split_by_core(allowed_cpus())[0]))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    limit = _read("/sys/fs/cgroup/memory.max")
    # The group's file cache can be reclaimed, so only its anonymous memory counts as used.
    used = re.search(r"^anon (\d+)", _read("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(available, int(limit) - int(used[1])) if limit.isdigit() and used else available


def gpus() -> list[dict[str, Any]]:
    found = []
    with _nvml() as handles:
        for handle in handles:
            gpu = {"name": pynvml.nvmlDeviceGetName(handle)}
            with contextlib.suppress(pynvml.NVMLError):  # not every device answers these
                gpu["driver"] = pynvml.nvmlSystemGetDriverVersion()
                gpu["memory_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            found.append(gpu)
    return found


def gpu_load(uuid: str) -> int | None:
    """The share of the last moment, in percent, for which this GPU was busy."""
    with _nvml() as handles, contextlib.suppress(pynvml.NVMLError):
        for handle in handles:
            if pynvml.nvmlDeviceGetUUID(handle).endswith(uuid):
                return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    return None


def torch_has_gpu() -> bool:
    """Whether there is a GPU in sight that torch calls `cuda`, as it does AMD's too."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if torch_built_with("hip"):
        return Path("/dev/kfd").exists()
    return torch_built_with("cuda") and bool(gpus())


def torch_built_with(toolkit: str) -> bool:
    spec = importlib.util.find_spec("torch")
    versions = _read(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else ""
    return bool(re.search(rf"^{toolkit}\b.*= ['\"]", versions, re.MULTILINE))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def hardware() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", _read("/proc/cpuinfo"), re.MULTILINE)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": model[1] if model else platform.machine(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": gpus(),
    }


def _split_by_core(cpus: list[int]) -> tuple[list[int], list[int]]:
    first: dict[str, int] = {}
    for cpu in cpus:
        siblings = _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first.setdefault(siblings or str(cpu), cpu)
    return list(first.values()), [cpu for cpu in cpus if cpu not in first.values()]


@contextlib.contextmanager
def _nvml() -> Iterator[list[Any]]:
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        yield []
        return
    try:
        yield handles
    finally:
        pynvml.nvmlShutdown()


def _read(file: str) -> str:
    try:
        return Path(file).read_text().strip()
    except OSError:
        return ""
