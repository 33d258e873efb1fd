"""What this machine has, found without importing torch."""

import contextlib
import importlib.metadata
import importlib.util
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil
import pynvml

CPU_INFO = "/proc/cpuinfo"
_PACKAGES = ("crosspath", "torch", "triton", "transformers", "numpy")

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
    return min([len(allowed_cpus()), *map(math.ceil, cgroup_cpu_quotas())])


def default_threads() -> int:
    return min(usable_cores(), len(_split_by_core(allowed_cpus())[0]))


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *cgroup_free_bytes()])


def gpus() -> list[dict[str, Any]]:
    """Those in sight. NVML lists every one, whatever CUDA_VISIBLE_DEVICES says."""
    found = []
    with _nvml() as handles:
        for handle in _visible(handles):
            gpu = {"name": pynvml.nvmlDeviceGetName(handle)}
            with contextlib.suppress(pynvml.NVMLError):  # not every device answers these
                gpu["driver"] = pynvml.nvmlSystemGetDriverVersion()
                gpu["memory_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            found.append(gpu)
    return found


def _visible(handles: dict[int, Any]) -> list[Any]:
    listed = _listed_devices("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return list(handles.values())
    found = []
    for entry in listed:
        with contextlib.suppress(pynvml.NVMLError, KeyError):
            by_uuid = (h for h in handles.values() if pynvml.nvmlDeviceGetUUID(h).startswith(entry))
            if entry.isdigit():
                found.append(handles[int(entry)])
            else:  # a MIG slice is found only by its whole name
                found.append(next(by_uuid, None) or pynvml.nvmlDeviceGetHandleByUUID(entry))
    return found


def _listed_devices(variable: str) -> list[str] | None:
    """Everything from the first invalid entry on is hidden."""
    if (value := os.environ.get(variable)) is None:
        return None
    entries = (entry.strip() for entry in value.split(","))
    return list(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, entries))


def gpu_load(uuid: str) -> int | None:
    """The share of the last moment, in percent, for which this GPU was busy."""
    with _nvml() as handles, contextlib.suppress(pynvml.NVMLError):
        for handle in handles.values():
            if pynvml.nvmlDeviceGetUUID(handle).endswith(uuid):
                return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    return None


def torch_has_gpu() -> bool:
    """Whether there is a GPU in sight that torch calls `cuda`, as it does AMD's too."""
    if torch_built_with("hip"):
        lists = (_listed_devices(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP", "ROCR"))
        return Path("/dev/kfd").exists() and [] not in lists
    return torch_built_with("cuda") and bool(gpus())


def torch_built_with(toolkit: str) -> bool:
    spec = importlib.util.find_spec("torch")
    versions = _read(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else ""
    return bool(re.search(rf"^{toolkit}\b.*= ['\"]", versions, re.MULTILINE))


def versions(more: Iterable[str] = ()) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in (*_PACKAGES, *more):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def cpu_name() -> str:
    if sys.platform == "darwin":
        ask = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(ask, capture_output=True, text=True).stdout.strip()
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", _read(CPU_INFO), re.MULTILINE))
    # Arm has only numbers, for the maker and the core.
    numbers = [f"{key} {facts[key]}" for key in ("CPU implementer", "CPU part") if key in facts]
    return facts.get("model name") or ", ".join([platform.machine(), *numbers])


def cpu_identity() -> str:
    """A virtual machine gives CPUs that have different instructions one bare name."""
    flags = re.search(r"^(?:flags|Features)\s*: (.*)", _read(CPU_INFO), re.MULTILINE)
    return " ".join([cpu_name(), *sorted(flags[1].split() if flags else ())])


def hardware() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_name(),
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
def _nvml() -> Iterator[dict[int, Any]]:
    """By index. A device that is counted may still refuse its handle."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        yield {}
        return
    handles = {}
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        yield handles
    finally:
        pynvml.nvmlShutdown()


def cgroup_cpu_quotas() -> Iterator[float]:
    """How many CPUs each group that we are in may keep busy."""
    for group in _groups("cpu"):
        quota, period = _read(group / "cpu.max").split() or (
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            yield int(quota) / int(period)


def cgroup_free_bytes() -> Iterator[int]:
    for group in _groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        # The group's file cache can be reclaimed, so only its anonymous memory counts as used.
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(group / "memory.stat"), re.MULTILINE)
        if limit.isdigit() and used:
            yield max(0, int(limit) - int(used[1]))


def _groups(controller: str) -> Iterator[Path]:
    """Ours and those above it, since the limit of any of them holds."""
    for line in _read(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _read(file: Path | str) -> str:
    try:
        return Path(file).read_text().strip()
    except OSError:
        return ""


def busy_seconds(cpus: Collection[int]) -> float:
    """Since the machine started, with what a hypervisor gave to others."""
    return sum(
        times.user + times.nice + times.system + getattr(times, "steal", 0.0)
        for cpu, times in enumerate(psutil.cpu_times(percpu=True))
        if cpu in cpus
    )
