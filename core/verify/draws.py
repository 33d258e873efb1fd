"""Gives eager, float64 and a compiled path the same random numbers.

One seed is not enough: what an op draws depends on its dtype and its strides, and eager's dropout
is another op than a compiler's. So each draw is made again, in float32 and in row-major order.
"""

import contextlib
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from crosspath.capture.internals.names import running_step, tree_map_only
from crosspath.capture.internals.op_schemas import OpMode, argument_names
from crosspath.models.workload.loader import seed_everything

_BY_NAME = ("rand", "randn", "randint", "randperm", "random", "normal", "uniform", "exponential")
# Rounded to bfloat16, a uniform number has to stay below 1.
_BELOW_ONE = 1 - 2**-8


class SameDraws(OpMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # What the forward pass drew. Two calls with one seed and one log had the same numbers.
        self.log: list[object] = []
        # An op whose numbers cannot be made the same.
        self.beyond: str | None = None

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """A fused attention kernel keeps its dropout to itself, so attention is plain ops."""
        self.log, self.beyond = [], None
        seed_everything(seed)
        with sdpa_kernel(SDPBackend.MATH), self:
            yield
        self.log.append(_python_state())

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        before = _torch_state(self._device)
        result = op(*args, **kwargs)  # for its dtype and strides
        if all(map(torch.equal, before, _torch_state(self._device))):
            return result
        for source, state in zip(_sources(self._device), before, strict=True):
            source.set_rng_state(state)
        kind = re.sub(r"(_like|_functional|_)?\..*", "", op.__name__)
        given = dict(zip(argument_names(op), args, strict=False)) | kwargs
        chance = given.get("p", 0.5) if "p" in argument_names(op) else None
        if kind == "native_dropout":
            kind, drawn = "bernoulli", result[1].copy_(_uniform(result[1]) < 1 - args[1])
            result[0].copy_(args[0] * drawn * (1 / (1 - args[1]) if args[1] < 1 else 0))
        elif kind == "bernoulli" and isinstance(chance, int | float):
            drawn = result.copy_(_uniform(result) < chance)
        elif kind in _BY_NAME:
            drawn = result.copy_(_in_float32(op, args, kwargs, result))
            if kind == "rand":
                drawn.mul_(_BELOW_ONE)
        else:
            self.beyond = kind
            return op(*args, **kwargs)
        if running_step() is None:  # a backward pass may draw again what it did not keep
            self.log.append((kind, drawn.numel()))
        return result


def generator_states(device: torch.device) -> object:
    """Equal before and after a call that draws nothing."""
    return [state.numpy().tobytes() for state in _torch_state(device)], _python_state()


def _sources(device: torch.device) -> list[Any]:
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]


def _torch_state(device: torch.device) -> list[Tensor]:
    return [source.get_rng_state() for source in _sources(device)]


def _python_state() -> int:
    of_numpy: Any = numpy.random.get_state()
    return hash((random.getstate(), of_numpy[1].tobytes(), of_numpy[2]))


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(like.shape, dtype=torch.float32, device=like.device)


def _in_float32(op: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor:
    def plain(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    args, kwargs = tree_map_only(Tensor, plain, (args, kwargs))
    if result.is_floating_point() and "dtype" in argument_names(op):
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)
