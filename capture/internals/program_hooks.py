"""The private parts of torch that show what a whole program does around its compiles."""

import contextlib
import logging
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch._dynamo import aot_compile, callback, eval_frame

from crosspath.base.errors import first_line
from crosspath.capture.internals.dynamo_hooks import Attempt
from crosspath.capture.internals.patching import TorchInternalsChanged, wrapped

_PHASES = {
    "LAZY_BACKWARD": "backward",
    "TRITON_AUTOTUNING": "autotuning",
    "CUDAGRAPH_RECORDING": "cuda-graph",
}
_CALL_IMPL = "_compiled_call_impl"
_current_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_CUDAGRAPH_LOGS = ("__perf_hints", "__cudagraphs")  # which one it is depends on the release
# Given the function and its arguments, it may return a context to hold for that call.
CallListener = Callable[[Any, Any, Any], contextlib.AbstractContextManager[Any] | None]


@contextlib.contextmanager
def deferred_compiles(listener: Callable[[str, str, bool], None]) -> Iterator[None]:
    """Gives the phase and compile ID of work that torch put off, and whether it has ended."""

    def hook(ended: bool) -> Callable[..., Any]:
        def hear(original: Any, handler: Any, about: Any) -> Any:
            if phase := _PHASES.get(about.callback_trigger.name):
                listener(phase, about.compile_id, ended)
            return original(handler, about)

        return hear

    # Not registered as callbacks, because `torch.compiler.reset()` drops those.
    owner = callback.CompilationCallbackHandler
    with contextlib.ExitStack() as hooks:
        for name, ended in (("run_start_callbacks", False), ("run_end_callbacks", True)):
            hooks.enter_context(wrapped(owner, name, hook(ended)))
            # A backward pass can start inside a compiled function.
            setattr(owner, name, torch.compiler.disable(vars(owner)[name]))
        yield


@contextlib.contextmanager
def cudagraph_skips(listener: Callable[[str], None]) -> Iterator[None]:
    """Torch warns of each. The warning is still shown."""

    @torch.compiler.disable
    def hear(record: logging.LogRecord) -> bool:
        if found := re.search(r"skipping cudagraphs? (?:due to )?(.*)", record.getMessage()):
            listener(found[1].partition(". Found from")[0].strip())
        return True

    loggers = [logging.getLogger(f"torch._inductor.cudagraph_utils.{n}") for n in _CUDAGRAPH_LOGS]
    for logger in loggers:
        logger.addFilter(hear)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(hear)


def compiled_calls(listener: CallListener) -> contextlib.AbstractContextManager[None]:
    """Tells of each call of what `torch.compile` returned, and adds no frame beneath it."""

    def hear(original: Any, *args: Any) -> Any:
        caller = sys._getframe(2)
        if caller.f_code.co_name == "compile_wrapper":
            held = caller.f_locals
            if not held.keys() >= {"fn", "args", "kwargs", "cleanups"}:
                raise TorchInternalsChanged("the wrapper of compiled functions")
            if context := listener(_as_given(held["fn"]), held["args"], held["kwargs"]):
                context.__enter__()
                held["cleanups"].append(lambda: _leave(context))
        return original(*args)

    return wrapped(eval_frame, "_callback_from_stance", hear)


def compiled_modules(listener: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Tells of each module that is given to `torch.compile`."""

    def hear(original: Any, *args: Any, **kwargs: Any) -> Any:
        listener()
        return original(*args, **kwargs)

    return wrapped(eval_frame.OptimizedModule, "__init__", hear)


def aot_compiles(
    listener: Callable[[Attempt], None], on_inputs: Callable[[Any, Any, Any], None]
) -> contextlib.AbstractContextManager[None]:
    """`torch.compile(…).aot_compile(…)` compiles no running frame, so no other hook sees it."""

    def hear(original: Any, model: Any, example_inputs: Any, *args: Any, **kwargs: Any) -> Any:
        given = _as_given(model)
        on_inputs(given, *example_inputs)
        function = getattr(given, "forward", given)
        # A fault of ours must not reach the program, so any callable has to do.
        attempt = Attempt(getattr(function, "__code__", original.__code__), "aot")
        with attempt.timed(listener):
            try:
                compiled = original(model, example_inputs, *args, **kwargs)
            except Exception as error:
                attempt.error = f"{type(error).__name__}: {first_line(error)}"
                raise
            attempt.made_graph = True
        return compiled

    return wrapped(aot_compile, "aot_compile_fullgraph", hear)


def _leave(context: contextlib.AbstractContextManager[Any]) -> None:
    """Newer releases put the dispatch keys back after this, which would undo leaving a mode."""
    restore = getattr(torch._C, "_dynamo_restore_local_dispatch_key_set", None)
    if restore:
        restore()
    try:
        context.__exit__(None, None, None)
    finally:
        if restore:
            torch._C._dynamo_save_local_dispatch_key_set()


def _as_given(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    if code and code.co_filename.endswith("_dynamo/external_utils.py"):
        function = getattr(function, "__wrapped__", function)
    owner = getattr(function, "__self__", None)
    calls = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")
    return owner if isinstance(owner, torch.nn.Module) and function.__name__ in calls else function


class UncompiledCalls(contextlib.ExitStack):
    """Tells of each call of a module that was given to `torch.compile`, made outside it.

    A hook would be traced, and an attribute of the module would go into its copies. But
    `Module.__call__` first reads `_compiled_call_impl`, so a descriptor on the class sees it.
    """

    def __init__(self, listener: Callable[[torch.nn.Module], None]) -> None:
        super().__init__()
        self._listener = listener
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __enter__(self) -> Self:
        if _CALL_IMPL not in vars(torch.nn.Module):
            raise TorchInternalsChanged(f"Module.{_CALL_IMPL}")
        for code in (UncompiledCalls.__get__.__code__, UncompiledCalls._on_compile.__code__):
            eval_frame.skip_code(code)
        self.enter_context(wrapped(eval_frame.OptimizedModule, "__init__", self._on_compile))
        return self

    def __get__(self, module: Any, owner: Any = None) -> None:
        if torch.compiler.is_compiling():  # first, since Dynamo can trace this
            return
        is_outside = id(module) in self._modules and not _current_callback()
        if is_outside and sys._getframe(1).f_code.co_name == "_wrapped_call_impl":
            self._listener(module)

    def __reduce__(self) -> Any:
        """A class that is pickled by value gets torch's own None."""
        return type(None), ()

    def _on_compile(self, original: Any, compiled: Any, module: Any, context: Any) -> None:
        original(compiled, module, context)
        if isinstance(context, eval_frame.DisableContext):
            return
        self._modules[id(module)] = module
        if getattr(kind := type(module), _CALL_IMPL) is None and _CALL_IMPL not in vars(kind):
            setattr(kind, _CALL_IMPL, self)
            self.callback(delattr, kind, _CALL_IMPL)
