"""Puts other functions in the place of the kernels in each wrapper that Inductor loads."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from torch._inductor.codecache import PyCodeCache

from crosspath.capture.inductor_wrapper import kernel_digest, kernel_sources
from crosspath.capture.internals.patching import wrapped


class Replacing(contextlib.ExitStack):
    def __init__(self, launches: Mapping[str, Callable[..., Any]]) -> None:
        """`launches` are by the digest of the kernel that each stands in for."""
        super().__init__()
        self._launches = launches
        # By digest, the names of the kernels that were met.
        self.replaced: dict[str, list[str]] = {}

    def __enter__(self) -> Self:
        self.enter_context(wrapped(PyCodeCache, "load_by_key_path", self._on_load))
        return self

    def _on_load(self, original: Any, *args: Any, **kwargs: Any) -> ModuleType:
        module = original.__func__(PyCodeCache, *args, **kwargs)
        if hasattr(module, "call"):
            for name, source in kernel_sources(Path(module.__file__).read_text("utf-8")).items():
                if launch := self._launches.get(digest := kernel_digest(source)):
                    self.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, _as_triton(launch) if "@triton" in source else launch)
                    self.replaced.setdefault(digest, []).append(name)
        return module


def _as_triton(launch: Callable[..., Any]) -> SimpleNamespace:
    """A wrapper names the current stream, which Triton takes by itself."""
    return SimpleNamespace(run=lambda *arguments, stream: launch(*arguments))
