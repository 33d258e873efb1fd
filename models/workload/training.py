"""One training step: a forward pass, and the gradients of what it returns."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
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


@contextlib.contextmanager
def watching_gradients(
    weights: Mapping[str, Tensor], instead: Mapping[str, Any]
) -> Iterator[dict[str, Tensor]]:
    """Gives those of a step's own backward passes. The step goes on with any in `instead`."""
    seen: dict[str, Tensor] = {}

    def hook(name: str, gradient: Tensor) -> Tensor | None:
        later = (f"{name} in backward pass {number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([name], later) if each not in seen)
        seen[name], other = gradient.detach().clone(), instead.get(name)
        if isinstance(other, Tensor) and (other.shape, other.layout) == (
            gradient.shape,
            gradient.layout,
        ):
            return other.to(gradient.device, gradient.dtype, copy=True)
        return None

    with contextlib.ExitStack() as hooks:
        for name, weight in weights.items():
            hooks.enter_context(weight.register_hook(functools.partial(hook, GRADIENT + name)))
        yield seen


class StockOptimiser:
    """AdamW as it comes, in eager. Its weights are float32 at least, or its eps would vanish."""

    def __init__(self, slots: Mapping[str, Any]) -> None:
        self._weights = {
            name: value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)
            for name, value in slots.items()
            if isinstance(value, nn.Parameter) and value.requires_grad
        }
        self._adam = torch.optim.AdamW([{"params": list(self._weights.values())}])

    def step(self, outcome: Mapping[str, Any], slots: Mapping[str, Any]) -> None:
        """Moves the weights in `slots`. A tied one has its gradient under one of its names."""
        found = {name: outcome.get(f"{GRADIENT}self.{name}") for name in self._weights}
        gradients = {name: each for name, each in found.items() if each is not None}
        for name, gradient in gradients.items():
            self._weights[name].grad = gradient.to(self._weights[name])
        self._adam.step()
        for name in gradients:
            slots[name].copy_(self._weights[name])


def _is_dropout(module: nn.Module, attribute: str) -> bool:
    return attribute == "p" and "Dropout" in type(module).__name__
