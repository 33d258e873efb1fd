"""`tune` prints this function as it stands, which is why it has no annotations."""
# mypy: allow-untyped-defs

import math
import os
from pathlib import Path


def onnx_threads(most=None):
    """At 0 ONNX Runtime takes each core of the machine, whatever a container may use."""
    limits = [len(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else []
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        files = [Path("/sys/fs/cgroup", name) for name in names]
        words = [word for file in files if file.exists() for word in file.read_text().split()]
        if words and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min((n for n in (most, *limits) if n and n < (os.cpu_count() or 1)), default=0)
