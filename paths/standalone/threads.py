"""`tune` prints this function as it stands, which is why it has no annotations."""
# mypy: allow-untyped-defs

import contextlib

import torch


@contextlib.contextmanager
def threads(most):
    before = torch.get_num_threads()
    if before > most:
        torch.set_num_threads(most)
    try:
        yield
    finally:
        if before > most:
            torch.set_num_threads(before)
