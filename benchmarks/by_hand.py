"""A Llama layer on one path, as an expert would do it without crosspath. Prints one JSON line.

Run `eager` first: it alone computes the float64 reference, and leaves it in --folder.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Something to call and wait for, and a way to read its result as a tensor.
Runner = tuple[Callable[[], Any], Callable[[Any], Tensor]]


class Layer(nn.Module):
    def __init__(self, dim: int, head: int) -> None:
        super().__init__()
        self.head = head
        self.norm1, self.norm2 = nn.RMSNorm(dim, 1e-5), nn.RMSNorm(dim, 1e-5)
        for norm in (self.norm1, self.norm2):  # a gain of exactly 1 can be folded away
            nn.init.uniform_(norm.weight, 0.9, 1.1)
        self.q, self.o = (nn.Linear(dim, dim, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(dim, dim // 4, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(dim, dim * 7 // 2, bias=False) for _ in range(2))
        self.down = nn.Linear(dim * 7 // 2, dim, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(t: Tensor) -> Tensor:
            return t.view(*x.shape[:2], -1, self.head).transpose(1, 2)

        def turn(t: Tensor) -> Tensor:
            half = self.head // 2
            return t * cos + torch.cat((-t[..., half:], t[..., :half]), -1) * sin

        h = self.norm1(x)
        q, k, v = turn(heads(self.q(h))), turn(heads(self.k(h))), heads(self.v(h))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).reshape(x.shape))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def with_torch(layer: Layer, inputs: list[Tensor], flags: argparse.Namespace) -> Runner:
    mode = "reduce-overhead" if flags.path == "inductor:cudagraphs" else None
    function = layer if flags.path == "eager" else torch.compile(layer, mode=mode)

    def call() -> Tensor:
        output = function(*inputs)
        if output.is_cuda:
            torch.cuda.synchronize()
        return output

    return call, Tensor.cpu


def with_jax(layer: Layer, inputs: list[Tensor], flags: argparse.Namespace) -> Runner:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    kernel = "cudnn" if flags.path == "xla:cudnn" else "xla"

    def norm(x: Any, gain: Any) -> Any:
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(
            x.dtype
        ) * gain

    def twin(w: dict[str, Any], x: Any, cos: Any, sin: Any) -> Any:
        def project(h: Any, name: str) -> Any:
            return (h @ w[name].T).reshape(*x.shape[:2], -1, layer.head)

        def turn(t: Any) -> Any:
            low, high = jnp.split(t, 2, -1)
            return t * cos[:, None] + jnp.concatenate((-high, low), -1) * sin[:, None]

        h = norm(x, w["norm1"])
        q, k, v = turn(project(h, "q")), turn(project(h, "k")), project(h, "v")
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x = x + mixed.reshape(x.shape) @ w["o"].T
        h = norm(x, w["norm2"])
        return x + (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T

    def put(tensor: Tensor) -> Any:
        return jnp.array(jnp.from_dlpack(tensor.detach()))

    weights = {name.removesuffix(".weight"): put(p) for name, p in layer.named_parameters()}
    arguments = (weights, *map(put, inputs))
    compiled = jax.jit(twin).lower(*arguments).compile()
    return (
        lambda: compiled(*arguments).block_until_ready(),
        lambda output: torch.tensor(jax.device_get(output.astype(jnp.float32))),
    )


def with_onnx(layer: Layer, inputs: list[Tensor], flags: argparse.Namespace) -> Runner:
    import onnxruntime as ort

    file, options = flags.folder / "layer.onnx", ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if getattr(flags, "interleaved", False):  # or its pool spins on, into the next path's round
        options.add_session_config_entry("session.force_spinning_stop", "1")
    torch.onnx.export(layer, tuple(inputs), file, opset_version=flags.opset, verbose=False)
    place = flags.device
    providers = [("CUDAExecutionProvider", {"use_tf32": 0})] if place == "cuda" else None
    session = ort.InferenceSession(file, options, providers, enable_fallback=False)
    binding = session.io_binding()
    for argument, tensor in zip(session.get_inputs(), inputs, strict=True):
        value = ort.OrtValue.ortvalue_from_numpy(tensor.cpu().numpy(), place)
        binding.bind_ortvalue_input(argument.name, value)
    binding.bind_output(session.get_outputs()[0].name, place)

    def call() -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return call, lambda _: torch.from_numpy(binding.copy_outputs_to_cpu()[0])


def calls_ms(call: Callable[[], Any]) -> list[float]:
    for _ in range(10):
        call()
    times, end = [], time.perf_counter() + 1.5
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return times


def kernel_ms(call: Callable[[], Any]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(20):
            call()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    times = [e.device_time / 1000 for e in sorted(events, key=lambda e: e.time_range.start)]
    each = len(times) // 20
    return statistics.median(sum(times[i * each : (i + 1) * each]) for i in range(20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    paths = ("eager", "inductor", "inductor:cudagraphs", "onnx", "xla", "xla:cudnn")
    parser.add_argument("path", choices=paths)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    for name, default in (("dim", 512), ("head", 64), ("seq", 128), ("opset", 23)):
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    dtype = getattr(torch, flags.dtype)
    with torch.device(flags.device):
        layer = Layer(flags.dim, flags.head).eval().to(dtype)
        angles = 6.28 * torch.rand(flags.seq, flags.head)
        inputs = [
            t.to(dtype) for t in (torch.randn(1, flags.seq, flags.dim), angles.cos(), angles.sin())
        ]
    prepare = {"onnx": with_onnx, "xla": with_jax}.get(flags.path.partition(":")[0], with_torch)
    call, read = prepare(layer, inputs, flags)
    output = read(call())
    times = calls_ms(call)
    row = {"latency_ms": statistics.median(times), "fastest_ms": min(times)}
    row["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if flags.device == "cuda" and flags.path != "onnx":
        row["kernel_ms"] = kernel_ms(call)
    if flags.path == "eager":
        torch.save(layer.double()(*(t.double() for t in inputs)).cpu(), flags.folder / "truth.pt")
    truth = torch.load(flags.folder / "truth.pt")
    print(json.dumps(row | {"error": float((output.double() - truth).norm() / truth.norm())}))


if __name__ == "__main__":
    main()
