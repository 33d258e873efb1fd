"""The private parts of Inductor that show what it did, and what it generated."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Self
from unittest import mock

from torch._dynamo.utils import counters
from torch._inductor import (
    codecache,
    compile_fx,
    config,
    cudagraph_trees,
    cudagraph_utils,
    decomposition,
    exc,
)
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch.fx import Graph

from crosspath.base.errors import PathError
from crosspath.capture.internals.patching import TorchInternalsChanged, all_wrapped, listening


class InductorActivity(contextlib.ExitStack):
    """Evidence that freezing, autotuning and CUDA graphs took place while it was open."""

    def __enter__(self) -> Self:
        self.froze = False
        self.autotuned = 0
        self.cudagraph_skips: list[str] = []
        freezing = (compile_fx, "fw_compiler_freezing", self._on_freeze)
        choosing = (AlgorithmSelectorCache, "__call__", self._on_choice)
        self.enter_context(all_wrapped(freezing, choosing))
        for name in ("perf_hint_log", "cudagraphs_log"):  # which one it is depends on the release
            if logger := getattr(cudagraph_utils, name, None):
                self.enter_context(listening(logger, self._on_hint))
        return self

    @property
    def cache_hits(self) -> int:
        return counters["inductor"]["fxgraph_cache_hit"]

    def has_cudagraphs(self) -> bool:
        import torch

        manager = cudagraph_trees.get_manager(torch.cuda.current_device(), False)
        return bool(manager and any(manager.roots.values()))

    def _on_freeze(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.froze = True
        return original(*args, **kwargs)

    def _on_choice(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.autotuned += len(args[2] if len(args) > 2 else kwargs["choices"]) > 1
        return original(*args, **kwargs)

    def _on_hint(self, message: str) -> None:
        if found := re.search(r"skipping cudagraphs? (?:due to )?(.*)", message):
            self.cudagraph_skips.append(found[1].partition(". Found from")[0].strip())


@contextlib.contextmanager
def decomposing(op: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Inductor traces `function` in place of the op, unless that returns NotImplemented."""
    with mock.patch.dict(decomposition.select_decomp_table(), {op: function}):
        yield


class _Rewrite(CustomGraphPass):
    def __init__(self, *functions: Callable[[Graph], None]) -> None:
        self.functions = functions

    def __call__(self, graph: Graph) -> None:
        for function in self.functions:
            function(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files(tuple(map(inspect.getfile, self.functions)))


def rewriting(function: Callable[[Graph], None]) -> contextlib.AbstractContextManager[Any]:
    """Inductor hands it each graph of Dynamo's first, whose nodes have an `example_value`."""
    outer = config.pre_grad_custom_pass
    earlier = outer.functions if isinstance(outer, _Rewrite) else ()
    return config.patch(pre_grad_custom_pass=_Rewrite(*earlier, function))


def wrapper_modules() -> list[ModuleType]:
    wrappers = [module for module in codecache.PyCodeCache.modules if hasattr(module, "call")]
    if counters["inductor"] and not wrappers:
        raise TorchInternalsChanged("Inductor's list of generated modules")
    return list(dict.fromkeys(wrappers))


@contextlib.contextmanager
def routing_kernel_calls(
    route: Callable[[str, Callable[[], Any], Sequence[Any]], Any],
) -> Iterator[None]:
    """Each call that a wrapper makes to a generated kernel becomes `route(name, run, args)`."""

    def routed(name: str, kernel: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return route(name, lambda: getattr(kernel, "run", kernel)(*args, **kwargs), args)

        return SimpleNamespace(run=call) if hasattr(kernel, "run") else call

    with contextlib.ExitStack() as stack:
        for module in wrapper_modules():
            for name, kernel in list(vars(module).items()):
                if re.match(r"cpp_(fused|\d)", name) or isinstance(kernel, CachingAutotuner):
                    stack.callback(setattr, module, name, kernel)
                    setattr(module, name, routed(name, kernel))
        yield


def chosen_binary(kernel: Any) -> tuple[str, dict[str, int]]:
    """For a Triton kernel that has run: its key in Triton's cache, and its block sizes."""
    (launcher,) = kernel.launchers
    return launcher.cache_hash, block_sizes(launcher.config)


def block_sizes(config: Any) -> dict[str, int]:
    return {name: size for name, size in config.kwargs.items() if "BLOCK" in name}


def raise_if_toolchain_is_missing(error: BaseException) -> None:
    inner = getattr(error, "inner_exception", error)
    if isinstance(inner, exc.InvalidCxxCompiler) or "InvalidCxxCompiler" in str(error):
        raise PathError(
            "no working C++ compiler was found: install g++ or clang++, or name one in CXX"
        ) from error
    if isinstance(inner, exc.TritonMissing):
        raise PathError(
            "no working Triton was found: torch's wheel for your GPU brings one"
        ) from error
