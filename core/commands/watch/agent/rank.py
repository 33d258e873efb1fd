"""Which rank of a job this process is. Asking does not load Dynamo."""

import os

import torch.distributed


def own_rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    names = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
    # Slurm numbers a job of one task too.
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        names.append("SLURM_PROCID")
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
