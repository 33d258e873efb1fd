"""One setting for the precision of torch's matmuls and convolutions."""

from collections import Counter
from typing import Any

import torch

from crosspath.models.workload.module_state import read_slots
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Workload
from crosspath.verify.judge import FLOORS


def configure_torch(device: str, dtype: str) -> torch.device:
    """Called after the user's code has run, which may have set its own."""
    torch.set_grad_enabled(False)
    tf32, cudnn, mkldnn = dtype == "tf32", torch.backends.cudnn, torch.backends.mkldnn
    # Torch has two sets of flags. The older does not undo the newer, and export refuses a mix.
    newer: list[Any] = [torch.backends, torch.backends.cuda.matmul, cudnn, mkldnn]
    newer += [getattr(owner, op) for owner in (cudnn, mkldnn) for op in ("conv", "rnn")]
    for flags in newer:
        flags.fp32_precision = "none"
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    cudnn.allow_tf32 = tf32
    if not tf32:  # as in a fresh process, or the compiled graphs of an export would miss its cache
        torch.backends.cuda.matmul.fp32_precision = "none"
    if device == "cpu":
        return torch.device("cpu")
    chosen = torch.device(torch.device(device).type, torch.device(device).index or 0)
    torch.accelerator.set_device_index(chosen)
    return chosen


def storage_dtype(dtype: str | None, autocast: bool) -> torch.dtype | None:
    """What weights and inputs are cast to. None leaves them as they were built."""
    if dtype is None:
        return None
    return torch.float32 if autocast or dtype == "tf32" else getattr(torch, dtype)


def dtype_as_built(workload: Workload) -> str:
    """The dtype of most of the weights, or else of most of the inputs."""
    for held in (tensors(read_slots(workload.module)), workload.inputs.tensors()):
        elements = Counter[str]()
        for tensor in held:
            if (name := str(tensor.dtype).removeprefix("torch.")) in FLOORS:
                elements[name] += tensor.numel()
        if elements:
            return elements.most_common(1)[0][0]
    return "float32"
