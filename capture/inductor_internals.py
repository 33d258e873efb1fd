"""Every private part of Inductor that crosspath reads."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch._dynamo.utils import counters
from torch._inductor import codecache, compile_fx, cudagraph_trees, cudagraph_utils, exc
from torch._inductor.select_algorithm import AlgorithmSelectorCache

from crosspath.capture.patching import Moved, listening, wrapped
from crosspath.workers.messages import Explained


class Effects(contextlib.ExitStack):
    """Evidence that freezing, autotuning and CUDA graphs took place while it was open."""

    def __enter__(self) -> Self:
        self.froze = False
        self.autotuned = 0
        self.cudagraph_skips: list[str] = []
        self.enter_context(wrapped(compile_fx, "fw_compiler_freezing", self._on_freeze))
        self.enter_context(wrapped(AlgorithmSelectorCache, "__call__", self._on_choice))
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
def counting_cpp_calls() -> Iterator[list[str]]:
    """Lists each call that Inductor's wrappers make to a C++ kernel that it generated."""
    called: list[str] = []
    wrappers = [module for module in codecache.PyCodeCache.modules if hasattr(module, "call")]
    if counters["inductor"] and not wrappers:
        raise Moved("Inductor's list of generated modules")

    def counted(name: str) -> Callable[..., Any]:
        def call(original: Callable[..., Any], *args: Any) -> Any:
            called.append(name)
            return original(*args)

        return call

    with contextlib.ExitStack() as stack:
        for module in set(wrappers):
            for name in [name for name in vars(module) if re.match(r"cpp_(fused|\d)", name)]:
                stack.enter_context(wrapped(module, name, counted(name)))
        yield called


def raise_if_toolchain_is_missing(error: BaseException) -> None:
    inner = getattr(error, "inner_exception", error)
    if isinstance(inner, exc.InvalidCxxCompiler) or "InvalidCxxCompiler" in str(error):
        raise Explained(
            "no working C++ compiler was found: install g++ or clang++, or name one in CXX"
        ) from error
    if isinstance(inner, exc.TritonMissing):
        raise Explained("no working Triton was found: run `pip install triton`") from error
