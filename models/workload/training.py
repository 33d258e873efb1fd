"""One training step: a forward pass, and the gradients of what it returns."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import CrosspathError
from crosspath.models.workload.tree import leaves

GRADIENT = "gradient of "


@dataclass(frozen=True)
class Trained:
    output: Any
    gradients: dict[str, Tensor]


def start_training(module: nn.Module, without_dropout: bool) -> bool:
    """Returns whether there was dropout to turn off."""
    for child in module.modules():
        child.training = True  # an exported module refuses train()
    rates = [
        (child, name)
        for child in (module.modules() if without_dropout else ())
        for name, value in vars(child).items()
        if isinstance(value, float) and value and ("drop" in name or _is_dropout(child, name))
    ]
    for child, name in rates:
        setattr(child, name, 0.0)
    return bool(rates)


def mark_inputs(module: nn.Module, inputs: list[Tensor]) -> None:
    """With nothing else to train, the gradients are those of the inputs."""
    if not any(tensor.requires_grad for tensor in (*module.parameters(), *inputs)):
        for tensor in (tensor for tensor in inputs if tensor.is_floating_point()):
            tensor.requires_grad_()


def seeded(named: Mapping[str, Any]) -> list[str]:
    """The outputs that the backward pass starts from: a loss if there is one, or else all."""
    live = [name for name, leaf in named.items() if isinstance(leaf, Tensor) and leaf.requires_grad]
    live = [name for name in live if name.startswith("output")]
    if not live:
        raise CrosspathError(
            "no output of the model depends on anything that needs a gradient.",
            "Leave --train out, or return a float computed from the parameters.",
        )
    return [name for name in live if name.endswith(("['loss']", ".loss"))] or live


@functools.cache
def cotangent(index: int, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    """The same on every path, and exact in every dtype. All ones would hide a normalisation."""
    if not shape:
        return torch.ones((), dtype=dtype, device=device)
    steps = torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(index))
    return (steps.float() / 8).to(device, dtype)


def with_gradients(forward: Callable[[], Any], sources: Mapping[str, Tensor]) -> Trained:
    """Nothing is added to `.grad`, so each call does the same work."""
    with torch.enable_grad():
        output = forward()
    named = dict(leaves(output, "output"))
    ends = [named[name] for name in seeded(named)]
    seeds = [cotangent(i, tuple(end.shape), end.dtype, end.device) for i, end in enumerate(ends)]
    found = torch.autograd.grad(ends, list(sources.values()), seeds, materialize_grads=True)
    return Trained(output, dict(zip(sources, found, strict=True)))


def _is_dropout(module: nn.Module, attribute: str) -> bool:
    return attribute == "p" and "Dropout" in type(module).__name__
