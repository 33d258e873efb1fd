"""Puts edited kernels into each wrapper that Inductor loads. An export's loader holds this text."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch._inductor.codecache import PyCodeCache
from torch.nn import Parameter

from crosspath.capture.kernel_sources import kernel_digest, kernel_sources

_TENSORS = (Tensor, Parameter)


def load_kernel(file: Path) -> ModuleType:
    """As a module, since Triton reads a kernel's source from that."""
    spec = importlib.util.spec_from_file_location(f"replaced_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))  # never a stale .pyc
    if triton := sys.modules.get("triton"):
        for each in vars(module).values():
            if isinstance(each, triton.JITFunction):
                each.run = _launching_directly(each, triton.runtime.driver)
    return module


def _launching_directly(kernel: Any, driver: Any) -> Any:
    """As Inductor launches its own. Triton's way is slower, so an unedited file would lose."""
    slowly, known = kernel.run, dict[tuple[Any, ...], tuple[Any, list[Any]]]()

    def run(*given: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        gpu = driver.active
        device = gpu.get_current_device()
        # All that Triton specialises a kernel on.
        kinds = [
            (x.dtype, x.data_ptr() % 16) if type(x) in _TENSORS else (type(x), x) for x in given
        ]
        key = (device, *kinds, *options.items())
        try:
            compiled, rest = known[key]
        except (KeyError, TypeError):
            compiled = None
        if compiled and type(grid) is tuple and not warmup:
            x, y, z = (*grid, 1, 1)[:3]
            launch = gpu.get_current_stream(device), compiled.function, compiled.packed_metadata
            compiled.run(x, y, z, *launch, None, None, None, *given, *rest)
            return compiled
        compiled, names = slowly(*given, grid=grid, warmup=warmup, **options), kernel.arg_names
        numbers = [x for x in given if type(x) not in _TENSORS] + [*options.values()]
        is_plain = all(type(x) in (int, bool, str) for x in numbers) and not warmup
        if is_plain and options.keys() >= {*names[len(given) :]}:
            known[key] = compiled, [options[name] for name in names[len(given) :]]
        return compiled

    return run


class Replacing:
    """Enter it around each call. Outside it, a graph that is shared has Inductor's own again."""

    def __init__(self, kernels: list[ModuleType], insists: bool = False) -> None:
        """If it `insists`, it raises when a call has ended and a file has found no place."""
        self._kernels, self._insists = {each.REPLACES: each for each in kernels}, insists
        self._load = vars(PyCodeCache)["load_by_key_path"]
        # A wrapper, a kernel's name there, Inductor's own and the edited one.
        self._places: dict[tuple[ModuleType, str], tuple[Any, Any]] = {}
        # By digest, the names of the kernels that were met.
        self.replaced: dict[str, list[str]] = {}

    def __enter__(self) -> "Replacing":
        setattr(PyCodeCache, "load_by_key_path", self._on_load)  # noqa: B010
        for (wrapper, name), (_, edited) in self._places.items():
            setattr(wrapper, name, edited)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        setattr(PyCodeCache, "load_by_key_path", self._load)  # noqa: B010
        for (wrapper, name), (own, _) in self._places.items():
            setattr(wrapper, name, own)
        if self._insists and not error and (unfit := self.unfit()):
            raise RuntimeError(f"{', '.join(unfit)}: the compiled model has no such kernel")

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        self.__exit__(None)
        try:
            yield
        finally:
            self.__enter__()

    def unfit(self) -> list[str]:
        unmet = (each for digest, each in self._kernels.items() if digest not in self.replaced)
        return [Path(str(each.__file__)).name for each in unmet]

    def _on_load(self, *args: Any, **kwargs: Any) -> ModuleType:
        wrapper = self._load.__func__(PyCodeCache, *args, **kwargs)
        code = Path(wrapper.__file__).read_text("utf-8") if hasattr(wrapper, "call") else ""
        for name, source in kernel_sources(code).items():
            kernel = self._kernels.get(digest := kernel_digest(source))
            if kernel and (wrapper, name) not in self._places:
                edited = _as_triton(kernel.launch) if "@triton" in source else kernel.launch
                self._places[wrapper, name] = getattr(wrapper, name), edited
                self.replaced.setdefault(digest, []).append(name)
                setattr(wrapper, name, edited)
        return wrapper


def _as_triton(launch: Any) -> SimpleNamespace:
    """A wrapper names the current stream, which Triton takes by itself."""
    return SimpleNamespace(run=lambda *arguments, stream: launch(*arguments))
