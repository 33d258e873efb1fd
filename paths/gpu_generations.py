"""Which GPUs get the kernels that need a recent one."""

import torch


def is_hopper_or_newer(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)
