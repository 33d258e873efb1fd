"""`tune` prints this function as it stands, which is why it has no annotations."""
# mypy: allow-untyped-defs

import contextlib

import torch


@contextlib.contextmanager
def tf32(allowed):
    """Torch has two sets of flags for this. Only the older sets both, and only the newer reads."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [(flags, flags.fp32_precision) for flags in (matmul, cudnn.conv, cudnn.rnn)]
    cudnn.allow_tf32 = allowed
    if (matmul.fp32_precision == "tf32") != allowed:  # its default is part of the caches' keys
        matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = (value == "tf32" for _, value in before[:2])
        for flags, value in before:
            flags.fp32_precision = value
