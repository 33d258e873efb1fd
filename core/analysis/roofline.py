"""Sets kernels against the roofline, and says what bounds a call."""

from crosspath.analysis.comparability import is_comparable
from crosspath.records.kernels import Kernel, Limit, Roofline
from crosspath.records.measurements import RunResult


def classify_bound(row: RunResult, roofline: Roofline) -> None:
    row.bottleneck.roofline = roofline
    kernels = row.listing.kernels or []
    for kernel in kernels:
        _rate(kernel, roofline)
    spent: dict[Limit, float] = {"compute": 0.0, "memory": 0.0, "launches": 0.0}
    for kernel in kernels:
        limit = kernels[kernel.part_of - 1].limit if kernel.part_of else kernel.limit
        if limit and kernel.time_ms:
            spent[limit] += kernel.time_ms
    in_kernels = sum(kernel.time_ms or 0 for kernel in kernels)
    if row.timing.latency_ms is None or not in_kernels or sum(spent.values()) < in_kernels / 2:
        row.missing["bound_by"] = "too few of its kernels have a time and a count of their work"
        return
    if not is_comparable(row):
        row.missing["bound_by"] = "the timing was disturbed"
        return
    call = max(row.timing.latency_ms.median, in_kernels)
    spent["launches"] += call - in_kernels
    row.bottleneck.time_by_limit = {limit: time / call for limit, time in spent.items()}
    row.bottleneck.bound_by = max(spent, key=spent.__getitem__)


def _rate(kernel: Kernel, roofline: Roofline) -> None:
    if kernel.bytes_moved is None or kernel.flops is None:
        return
    least_ms: dict[Limit, float] = {
        "compute": 1000 * kernel.flops / roofline.flops_per_s,
        "memory": 1000 * kernel.bytes_moved / roofline.bytes_per_s,
        "launches": roofline.launch_ms,
    }
    kernel.limit = max(least_ms, key=least_ms.__getitem__)
    if kernel.time_ms:
        kernel.share_of_limit = least_ms[kernel.limit] / kernel.time_ms
