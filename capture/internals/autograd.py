"""The private numbering by which a step of the backward pass is tied to its forward op."""

import torch


def latest_step() -> int:
    """Autograd has numbered an op's step by the time that the op runs."""
    return torch.autograd._get_sequence_nr() - 1


def running_step() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
