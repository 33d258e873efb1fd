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


def share_out_host_time(row: RunResult) -> None:
    host, times = row.host, [kernel.time_ms or 0 for kernel in row.listing.kernels or ()]
    if host.guard_ms is None or host.python_ms is None or host.graph_ms is None:
        return
    if not any(times):
        row.missing["host_share"] = "its kernels have no times"
        return
    # A GPU's kernels run beside the host, and the CPU's inside its graphs.
    kernels_ms = min(sum(times), host.graph_ms) if row.device == "cpu" else sum(times)
    host.launch_ms = host.graph_ms - kernels_ms if row.device == "cpu" else host.graph_ms
    on_host = host.guard_ms + host.python_ms + host.launch_ms
    host.host_share = on_host / (on_host + kernels_ms)
