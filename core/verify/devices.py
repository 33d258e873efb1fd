"""Whether torch can use the devices that were asked for."""

import time
import warnings
from typing import Any

import torch

from crosspath.base.errors import CrosspathError, describe
from crosspath.runtime import machine

_BUSY_GPU_PERCENT = 10
_LOAD_FADES_S = 2.5


def start_device(device: str) -> None:
    torch.ones(8, device=device).sum()


def still_works(device: torch.device) -> bool:
    """An assertion in a kernel leaves a GPU's context unusable."""
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


def check_gpu(device: str, ranks: int) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kind, built_for = device.partition(":")[0], torch.accelerator.current_accelerator()
        is_built = built_for is not None and built_for.type == kind
        count = (
            torch.accelerator.device_count() if is_built and torch.accelerator.is_available() else 0
        )
    if not count:
        why = "torch sees no GPU" if is_built else f"this torch was built without {kind.upper()}"
        said = f" ({describe(caught[0].message)})" if caught else ""  # type: ignore[arg-type]
        raise CrosspathError(
            f"the device {device} is not available: {why}{said}.",
            "Use --device cpu; `crosspath doctor` says what works here.",
        )
    first = int(device.partition(":")[2] or 0)
    if first >= count:
        raise CrosspathError(
            f"there is no device {device}.", f"The last GPU here is {kind}:{count - 1}."
        )
    if first + ranks > count:
        raise CrosspathError(
            f"--ranks {ranks} needs {ranks} GPUs from {device} on, and torch sees {count - first}.",
            "Give fewer ranks, or use --device cpu.",
        )


def name_of(properties: Any) -> str:
    """ROCm calls many different chips "AMD Radeon Graphics"."""
    return f"{properties.name} ({properties.gcnArchName})" if torch.version.hip else properties.name


def lasting_gpu_load(uuid: str) -> int | None:
    """The driver's figure lags by up to a second, so it can still show our own last work."""
    end = time.monotonic() + _LOAD_FADES_S
    while (load := machine.gpu_load(uuid) or 0) > _BUSY_GPU_PERCENT:
        if time.monotonic() > end:
            return load
        time.sleep(_LOAD_FADES_S / 10)
    return None
