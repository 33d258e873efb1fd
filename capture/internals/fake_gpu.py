"""Has torch compile for a GPU that is not there. Everything in here rests on torch's internals."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils import _triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from crosspath.capture.internals.inductor_hooks import block_sizes
from crosspath.capture.internals.patching import wrapped
from crosspath.capture.internals.python_backward import run_backward
from crosspath.capture.kernel_builder import Binary
from crosspath.records.chips import Chip

# Each of these either runs kernels on the GPU, or would keep code that was never loaded.
_SETTINGS = {
    "shape_padding": False,
    "fx_graph_cache": False,
    "compile_threads": 1,
    "autotune_local_cache": False,
}
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


class _RealOnTheHost(FakeTensorMode):
    """What needs no GPU keeps its values, as the NumPy calls do that Dynamo turns into ops."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for leaf in tree_leaves((args, kwargs)):
            device = leaf.device if isinstance(leaf, torch.Tensor) else leaf
            if isinstance(leaf, FakeTensor) or getattr(device, "type", "cpu") != "cpu":
                return super().dispatch(func, types, args, kwargs)
        return func(*args, **kwargs)


def fake_tensors() -> FakeTensorMode:
    return _RealOnTheHost(allow_non_fake_inputs=True)


@contextlib.contextmanager
def fake_device(chip: Chip, on_wrapper: Callable[[str], None]) -> Iterator[None]:
    """Inductor sees `chip`, and hands each wrapper that it generates over instead of loading it."""
    major, minor = divmod(chip.generated_as, 10)
    properties = SimpleNamespace(
        name=chip.example,
        gcnArchName=chip.example,
        major=major,
        minor=minor,
        multi_processor_count=chip.multiprocessors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=chip.cache_bytes,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=chip.shared_bytes - 1024,
        shared_memory_per_multiprocessor=chip.shared_bytes,
    )
    answers: list[tuple[Any, str, Any]] = [
        (torch.cuda, "get_device_properties", properties),
        (torch.cuda, "get_device_capability", (major, minor)),
        (torch.cuda, "current_device", 0),
        (torch.cuda, "is_bf16_supported", True),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface, "current_device", 0),
        (CudaInterface.Worker, "get_device_properties", properties),
        (CudaInterface.Worker, "current_device", 0),
        (scheduler, "has_triton", True),
        (_triton, "has_triton", True),
        (_triton, "triton_hash_with_backend", chip.name),
        (triton_helpers, "set_driver_to_gpu", None),
        (compile_fx, "_warn_tf32_disabled", None),
    ]

    def generate_only(original: Any, graph: Any) -> Any:
        on_wrapper(graph.codegen()[0].value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
        return SimpleNamespace(call=lambda inputs: [])

    with contextlib.ExitStack() as stack:
        for owner, name, value in answers:
            stack.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=value)))
        stack.enter_context(config.patch(_SETTINGS))
        stack.enter_context(
            torch._functorch.config.patch(
                enable_autograd_cache=False, force_non_lazy_backward_lowering=True
            )
        )
        stack.enter_context(wrapped(torch.autograd, "_engine_run_backward", run_backward))
        stack.enter_context(wrapped(GraphLowering, "compile_to_module", generate_only))
        stack.enter_context(
            wrapped(joint_graph.UniformValueConstantFolder, "_deduce_value", _fold_on_cpu)
        )
        stack.enter_context(
            mock.patch.object(torch._C, "_conv_determine_backend_memory_format", _cudnn_layout)
        )
        yield


def backend(settings: dict[str, Any]) -> Callable[..., Any]:
    """Generates each graph's code, and then lets the graph itself carry the fake tensors on."""

    def generate(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        untouched = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        compile_fx.compile_fx(graph, inputs, config_patches=settings or None)
        return untouched.forward

    return generate


def assembler(name: str, source: str, chip: Chip) -> Callable[[], Binary]:
    """Assembles with the first of the block sizes that Inductor would time, in any thread."""
    kernel = getattr(PyCodeCache.load(source), name)
    choice = kernel.configs[0]
    about = kernel._create_compile_meta(choice)
    options = kernel._create_compile_options(choice, about)
    if chip.is_amd:
        options = {key: options[key] for key in ("num_warps", "num_stages", "sanitize_overflow")}
        target = GPUTarget("hip", chip.name, chip.warp_size)
    else:
        target = GPUTarget("cuda", chip.generated_as, chip.warp_size)
    unit = ASTSource(kernel.fn, about["signature"], about["constants"], about["configs"][0])

    def assemble() -> Binary:
        files = triton.compile(unit, target=target, options=options).metadata_group
        return Binary(Path(next(iter(files.values()))).parent, block_sizes(choice))

    return assemble


def _cudnn_layout(input: torch.Tensor, weight: torch.Tensor, backend: Any) -> torch.memory_format:
    """cuDNN keeps channels last. Without a GPU, torch would answer for its slow convolution."""
    layouts = {suggest_memory_format(operand) for operand in (input, weight)}
    return next(iter(layouts - {torch.contiguous_format}), torch.contiguous_format)


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("device"):
            kwargs = kwargs | {"device": torch.device("cpu")}
        return func(*args, **(kwargs or {}))


def _fold_on_cpu(original: Any, folder: Any, node: Any) -> Any:
    """This pass works out one element of each constant tensor, for real."""
    with _OnCpu():
        return original(folder, node)
