"""Calls of modules in a program, seen without loading Dynamo."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from crosspath.capture.internals.patching import TorchInternalsChanged, wrapped


def outermost_calls(listener: Callable[[nn.Module, Any, Any], None]) -> RemovableHandle:
    """A global hook is given no keyword arguments, so they are read from torch's own frame."""
    call = nn.Module._call_impl.__code__

    def hear(module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        own: FrameType | None = None
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if frame.f_code is call:
                if own:
                    return
                own = frame
            frame = frame.f_back
        if own is None or "kwargs" not in own.f_locals:
            raise TorchInternalsChanged("the call of a module")
        listener(module, args, own.f_locals["kwargs"])

    return nn.modules.module.register_module_forward_pre_hook(hear)


def around_calls(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Calls `wrapper(call, module, *args, **kwargs)`. Unlike a hook, it can change `forward`."""
    return wrapped(nn.Module, "__call__", wrapper)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def uncompiled(value: Any) -> Any:
    """What was given to `torch.compile`, if this came from it; otherwise the value itself."""
    if isinstance(value, nn.Module):
        return value._modules.get("_orig_mod", value)
    code = getattr(value, "__code__", None) if type(value) is type(uncompiled) else None
    if code and code.co_name == "compile_wrapper":
        return value._torchdynamo_orig_callable
    return value


def compiled_parts(model: nn.Module) -> list[str]:
    """The names of the modules that are compiled already. The model itself is ""."""
    return [
        name
        for name, module in model.named_modules()
        if module._compiled_call_impl is not None
        or uncompiled(module) is not module
        or uncompiled(forward := vars(module).get("forward")) is not forward
    ]
