"""The limits that a container or a scheduler such as Slurm sets, in either version of cgroups."""

import re
from collections.abc import Iterator
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_quotas() -> Iterator[float]:
    """How many CPUs each group that we are in may keep busy."""
    for group in _groups("cpu"):
        quota, period = read(group / "cpu.max").split() or (
            read(group / "cpu.cfs_quota_us"),
            read(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            yield int(quota) / int(period)


def free_bytes() -> Iterator[int]:
    for group in _groups("memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        # The group's file cache can be reclaimed, so only its anonymous memory counts as used.
        used = re.search(r"^(?:anon|total_rss) (\d+)", read(group / "memory.stat"), re.MULTILINE)
        if limit.isdigit() and used:
            yield max(0, int(limit) - int(used[1]))


def _groups(controller: str) -> Iterator[Path]:
    """Ours and those above it, since the limit of any of them holds."""
    for line in read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            own = Path(path.lstrip("/"))
            yield from (ROOT / controllers / group for group in (own, *own.parents))


def read(file: Path | str) -> str:
    try:
        return Path(file).read_text().strip()
    except OSError:
        return ""
