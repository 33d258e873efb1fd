"""The model's own code that runs in a backward pass, and eager runs that leave some of it out."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import torch
import torch.utils.checkpoint as checkpointing
from torch import nn
from torch.autograd import Function

from crosspath.base.frames import calling_site, is_model_code
from crosspath.capture.internals.patching import wrapped
from crosspath.capture.sites import RunningModule

Kind = Literal["hook", "backward", "checkpoint"]
_RECOMPUTING = "_checkpoint_without_reentrant_generator"


@dataclass(frozen=True)
class BackwardCode:
    kind: Kind
    # The line that sets it up.
    site: tuple[str, int]


@contextlib.contextmanager
def leaving_out(
    root: nn.Module, left: Callable[[BackwardCode], bool]
) -> Iterator[dict[BackwardCode, str]]:
    """Gives all that the model sets up, each with its module."""
    seen, running = dict[BackwardCode, str](), RunningModule(root)

    def is_left(kind: Kind) -> bool:
        if (site := calling_site()) is None:
            return False
        seen.setdefault(code := BackwardCode(kind, site), running())
        return left(code)

    def register(original: Any, tensor: torch.Tensor, hook: Any) -> Any:
        return original(tensor, (lambda gradient: None) if is_left("hook") else hook)

    def recompute(original: Any, *args: Any, **kwargs: Any) -> Any:
        return iter([None]) if is_left("checkpoint") else original(*args, **kwargs)

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is checkpointing.CheckpointFunction and is_left("checkpoint"):
            return args[0](*args[2:])
        code = getattr(cls.backward, "__code__", None)
        if code and is_model_code(code.co_filename) and is_left("backward"):
            context = [mock.Mock()] if cls.setup_context is Function.setup_context else []
            return cls.forward(*context, *args, **kwargs)
        return plain_apply.__get__(None, cls)(*args, **kwargs)

    plain_apply = vars(Function)["apply"]
    # Newer releases have moved its body.
    name = (
        f"{_RECOMPUTING}_impl" if hasattr(checkpointing, f"{_RECOMPUTING}_impl") else _RECOMPUTING
    )
    with (
        wrapped(torch.Tensor, "register_hook", register),
        wrapped(checkpointing, name, recompute),
        mock.patch.object(Function, "apply", classmethod(apply)),
    ):
        yield seen
