"""ONNX Runtime's execution providers, and moving tensors to and from them."""

import functools
import importlib.metadata
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort
import onnxscript
import psutil
import torch

from crosspath.base.errors import UnsupportedDtype, first_line
from crosspath.capture.kernels.onnx_profile import CPU_PROVIDER
from crosspath.paths.contract import Target, Unsupported

# The providers that work in the memory of a device that torch calls `cuda`.
_ON_AMD = ("rocm", "migraphx")
_ON_GPU = ("cuda", "tensorrt", *_ON_AMD)
# By the field of `OnnxOptions` that turns each on.
_CUDA_FLAGS = {"cuda_graph": "enable_cuda_graph", "nhwc": "prefer_nhwc"}
_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# Parts of the names of the ops that TF32 could round, ONNX Runtime's fused ones included.
_MULTIPLYING = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_ADDER = """<ir_version: 10, opset_import: ["": 20]>
twice (float[4] x) => (float[4] y) { y = Add(x, x) }"""


class Provider:
    """The CPU provider, and what the others share with it."""

    name = CPU_PROVIDER
    device_type = "cpu"
    # Tried in order. 23 keeps attention and RMSNorm whole, but some such graphs load and then fail.
    opsets: tuple[int, ...] = (23, 20)
    caveat: str | None = None
    # Whether a scatter may be given one buffer as both its input and its output.
    scatters_in_place = True

    def __init__(self, target: Target) -> None:
        self.target = target
        self.device_id = target.device.index or 0

    def open(self, file: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        session = ort.InferenceSession(file, options, self.request(options), enable_fallback=False)
        if session.get_providers()[0] != self.name:
            why = installation_fault() or "check its libraries"
            raise Unsupported(f"{self.name} is installed but did not start; {why}")
        return session

    def place(self, memory: Any) -> tuple[str, int]:
        """Where a session wants an input or output. Even on a GPU, shapes stay on the CPU."""
        on_host = memory.name == "Cpu" or self.device_type == "cpu"
        return ("cpu", 0) if on_host else (self.device_type, self.device_id)

    def upload(self, tensor: torch.Tensor, memory: Any) -> ort.OrtValue:
        host = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if host.dtype != torch.bfloat16:
            return ort.OrtValue.ortvalue_from_numpy(host.numpy(), *self.place(memory))
        # NumPy has no bfloat16.
        bits, kind = host.view(torch.uint16).numpy(), onnx.TensorProto.BFLOAT16
        value = ort.OrtValue.ortvalue_from_shape_and_type(bits.shape, kind, *self.place(memory))
        value.update_inplace(ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, kind))
        return value

    def download(self, binding: ort.IOBinding) -> list[torch.Tensor]:
        return [
            torch.from_dlpack(value).to(torch.bool if value.data_type() == "tensor(bool)" else None)
            for value in binding.get_outputs()
        ]

    def wait(self, binding: ort.IOBinding) -> None:
        """On the CPU, a run returns when it is done."""

    def request(self, options: ort.SessionOptions) -> list[Any] | None:
        return [self.name]


class Cuda(Provider):
    name = "CUDAExecutionProvider"
    device_type = "cuda"

    def __init__(self, target: Target, has_tight_arena: bool = False) -> None:
        """Left alone, its arena doubles each time that it grows."""
        super().__init__(target)
        self._arena = {"arena_extend_strategy": "kSameAsRequested"} if has_tight_arena else {}
        self._convolves_only_in_half = False

    def open(self, file: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        self._convolves_only_in_half = convolves_only_in_half(ir.load(file))
        return super().open(file, options)

    def wait(self, binding: ort.IOBinding) -> None:
        binding.synchronize_outputs()

    def request(self, options: ort.SessionOptions) -> list[Any] | None:
        # It is on unless it is turned off. Off, it drops tensor-core plans for any convolution.
        tf32 = int(self.target.dtype == "tf32" or self._convolves_only_in_half)
        search = "HEURISTIC" if self.has_dynamic_shapes else "EXHAUSTIVE"
        own = {"device_id": self.device_id, "use_tf32": tf32, "cudnn_conv_algo_search": search}
        asked = (flag for key, flag in _CUDA_FLAGS.items() if self.target.variant_options.get(key))
        return [(self.name, own | self._arena | dict.fromkeys(asked, 1))]

    @property
    def has_dynamic_shapes(self) -> bool:
        return self.target.dynamic_dims or self.target.variant == "dynamic"


def convolves_only_in_half(model: ir.Model) -> bool:
    """It has a convolution, and no product that TF32 could round. An unknown dtype might be."""
    nodes = [n for n in model.graph.all_nodes() if any(op in n.op_type for op in _MULTIPLYING)]
    is_half = all((first := node.inputs[0]) and first.dtype in _HALF for node in nodes)
    return is_half and not model.functions and any("Conv" in node.op_type for node in nodes)


class OtherGpu(Cuda):
    scatters_in_place = False

    def request(self, options: ort.SessionOptions) -> list[Any] | None:
        own: list[Any] = [(self.name, {"device_id": self.device_id})]
        # Without CUDA behind it, what TensorRT cannot take would run on the CPU.
        is_backed = "tensorrt" in _short(self.name) and Cuda.name in ort.get_available_providers()
        return own + (Cuda(self.target).request(options) or []) if is_backed else own


class WebGpu(Provider):
    name = "WebGpuExecutionProvider"
    device_type = "webgpu"
    opsets = (20,)
    scatters_in_place = False
    caveat = "WebGPU says nothing about ONNX Runtime's speed with CUDA"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.dtype not in ("float32", "float16"):
            raise UnsupportedDtype(f"WebGPU has no {target.dtype}; use float16 or float32")
        if self.device_id:
            raise Unsupported("the WebGPU plug-in picks its own GPU, so it cannot be given one")
        self._devices = webgpu_devices()
        if not self._devices:
            raise Unsupported("the WebGPU plug-in found no GPU; it needs Vulkan (libvulkan1)")

    def open(self, file: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        try:
            session = super().open(file, options)
        except Exception as error:
            if "WebGPU adapter" not in str(error):
                raise
            why = first_line(str(error).partition("Failed to get")[2])
            raise Unsupported(f"could not get {why}; install libvulkan1") from error
        if not _vulkan_reached_nvidia():
            raise Unsupported("WebGPU did not open the NVIDIA GPU; install its Vulkan driver")
        marker = numpy.zeros(4, numpy.float32)
        self._fence = [ort.OrtValue.ortvalue_from_numpy(marker, "webgpu")]
        self._fence_copy = [ort.OrtValue.ortvalue_from_numpy(marker)]
        return session

    def download(self, binding: ort.IOBinding) -> list[torch.Tensor]:
        return [torch.from_numpy(array) for array in binding.copy_outputs_to_cpu()]

    def wait(self, binding: ort.IOBinding) -> None:
        # `synchronize_outputs` returns at once here; a copy to the host waits for the queue.
        ort.copy_tensors(self._fence, self._fence_copy)

    def request(self, options: ort.SessionOptions) -> list[Any] | None:
        options.add_provider_for_devices(self._devices[:1], {})
        return None


def _asked_for(target: Target) -> Provider:
    """`onnx:PROVIDER`, with or without its suffix, in any case."""
    by_name = {_short(name): name for name in ort.get_available_providers()}
    if importlib.util.find_spec("onnxruntime_ep_webgpu"):
        by_name[_short(WebGpu.name)] = WebGpu.name
    if _short(target.variant) == "nvtensorrtrtx":
        raise Unsupported("TensorRT RTX is a plug-in, and crosspath registers only WebGPU's")
    name = by_name.get(_short(target.variant))
    if name is None:
        raise Unsupported(
            f"this ONNX Runtime has no provider {target.variant!r}; it has {', '.join(by_name)}"
        )
    needs_gpu = name == WebGpu.name or _short(name) in _ON_GPU
    if needs_gpu != target.on_gpu:
        raise Unsupported(f"{name} goes with --device {'cuda' if needs_gpu else 'cpu'}")
    for known in (Provider, Cuda, WebGpu):
        if name == known.name:
            return known(target)
    provider = OtherGpu(target) if needs_gpu else Provider(target)
    provider.name = name
    provider.caveat = "the provider has its own default settings, precision among them"
    if _short(name) in _ON_AMD:  # to ONNX Runtime, `cuda` memory is NVIDIA's
        provider.device_type = "cpu"
        provider.caveat += "; inputs and outputs lie on the host, so its time includes their copies"
    return provider


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def choose_provider(target: Target) -> Provider:
    if target.variant not in ("", "dynamic"):
        return _asked_for(target)
    if target.device.type == "cpu":
        return Provider(target)
    if torch.version.hip or target.device.type != "cuda":
        raise Unsupported(
            "ONNX Runtime has no default provider for this GPU; name one, as in onnx:migraphx"
        )
    if Cuda.name in ort.get_available_providers():
        return Cuda(target)
    lacks = f"this ONNX Runtime has no CUDA provider: {_how_to_install()}"
    raise Unsupported(installation_fault() or lacks)


def installation_fault() -> str | None:
    """Both builds own one folder, so the later install wins."""
    built_for, torchs = getattr(ort, "cuda_version", ""), torch.version.cuda or ""
    if Cuda.name not in ort.get_available_providers():
        is_overwritten = any(importlib.metadata.distributions(name="onnxruntime-gpu"))
        why = "onnxruntime's CPU build was installed over onnxruntime-gpu"
        return f"{why}: {_how_to_install()}" if is_overwritten else None
    if built_for and torchs and built_for.split(".")[0] != torchs.split(".")[0]:
        return (
            f"onnxruntime-gpu is for CUDA {built_for}, and torch for {torchs}: {_how_to_install()}"
        )
    return None


def _how_to_install() -> str:
    releases = "<1.27" if (torch.version.cuda or "").startswith("12.") else ">=1.30"
    return f"run `pip install --force-reinstall --no-deps 'onnxruntime-gpu{releases}'`"


@functools.cache
def webgpu_devices() -> list[Any]:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]


def _vulkan_reached_nvidia() -> bool:
    """The plug-in does not say which adapter it took, and Vulkan can be emulated on the CPU."""
    return any("libnvidia-gl" in region.path for region in psutil.Process().memory_maps())


def probe(device: str) -> str:
    provider = choose_provider(Target(torch.device(device), "float32"))
    onnx.save(onnx.parser.parse_model(_ADDER), file := Path(tempfile.mkdtemp(), "twice.onnx"))
    session = provider.open(file, ort.SessionOptions())
    session.run(None, {"x": numpy.ones(4, numpy.float32)})
    versions = f"onnxruntime {ort.__version__}, onnxscript {onnxscript.__version__}"
    return f"{versions}, {provider.name}"
