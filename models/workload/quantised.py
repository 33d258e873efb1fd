"""Linear layers with low-precision weights. Every path gets the same integers, and its own kernel.

docs/models.md gives the three schemes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.capture.internals import names

GROUP = 128
_SMALL_GROUP = 32
# Every kernel here wants sizes that are a multiple of this.
_ALIGNMENT = 16
# cuBLAS refuses an int8 product of 16 rows or fewer.
_FEWEST_INT8_ROWS = 32


def _upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scale(x: Tensor, largest: float, dim: int | tuple[int, ...]) -> Tensor:
    return _upcast(x.abs().amax(dim, keepdim=True)).clamp(min=1e-12) / largest


class QuantizedLinear(nn.Module):
    # Set by `prepare`, which alone knows the device and the dtype.
    has_kernel = True

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        # Some models ask a layer's weight for its dtype.
        self.weight = nn.Buffer(weight.new_empty(0))
        self.codes, self.scales = map(nn.Buffer, self.encode(weight.detach()))

    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def multiply(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def prepare(self) -> None:
        """Called whenever the data has moved to another device or dtype."""

    def forward(self, x: Tensor) -> Tensor:
        product = self.multiply(x.reshape(-1, self.in_features)).to(x.dtype)
        product = product.reshape(*x.shape[:-1], self.out_features)
        return product if self.bias is None else product + self.bias


class Int8Linear(QuantizedLinear):
    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scales = _scale(weight, 127, -1).to(weight.dtype)
        return (_upcast(weight) / scales).round().clamp(-127, 127).to(torch.int8), scales[:, 0]

    def multiply(self, rows: Tensor) -> Tensor:
        scales, count = _scale(rows, 127, -1), rows.shape[0]
        codes = (rows / scales).round().to(torch.int8)
        if rows.is_cuda and count < _FEWEST_INT8_ROWS:
            codes = F.pad(codes, (0, 0, 0, _FEWEST_INT8_ROWS - count))
        return names.int_mm(codes, self.codes.T)[:count] * scales * self.scales


def has_fp8(capability: tuple[int, int]) -> bool:
    """AMD's numbers are other chips', and the MI300 (9.4) has only a float8 of its own."""
    if torch.version.hip:
        return capability == (9, 5) or capability >= (12, 0)
    return capability >= (8, 9)


class Fp8Linear(QuantizedLinear):
    DTYPE, LARGEST = torch.float8_e4m3fn, 448.0

    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        # A power of two is exact in every dtype that the model may be cast to.
        scale = _scale(weight, self.LARGEST, (0, 1)).log2().ceil().exp2().clamp(min=2**-24)
        return (_upcast(weight) / scale).to(self.DTYPE), scale.to(weight.dtype)

    def prepare(self) -> None:
        lacking = self.codes.is_cuda and not has_fp8(torch.cuda.get_device_capability())
        self.has_kernel = self.scales.dtype != torch.float64 and not lacking

    def multiply(self, rows: Tensor) -> Tensor:
        scale = _scale(rows, self.LARGEST, (0, 1))
        codes = (rows / scale).clamp(-self.LARGEST, self.LARGEST).to(self.DTYPE)
        if not self.has_kernel:
            return F.linear(codes.to(scale.dtype), self.codes.to(scale.dtype)) * scale * self.scales
        scales = scale.reshape(()), self.scales.float().reshape(())
        return names.scaled_mm(codes, self.codes.T, *scales, out_dtype=rows.dtype)


def unpack_int4(codes: Tensor) -> Tensor:
    """From 0 to 15, which stand for -8 to 7. The low half of a byte comes first."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1)


@torch.library.custom_op("crosspath::int4_linear", mutates_args=())
def int4_linear(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """One op in an exported graph, for a compiler to match. As written here, it upcasts."""
    return _upcast_int4_linear(rows, codes, scales)


@int4_linear.register_fake
def _(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], codes.shape[0])


def _upcast_int4_linear(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    groups = (unpack_int4(codes).to(scales.dtype) - 8).unflatten(1, (scales.shape[1], -1))
    return F.linear(rows, (groups * scales[..., None]).flatten(1))


class Int4Linear(QuantizedLinear):
    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        self.group = _SMALL_GROUP if self.in_features % GROUP else GROUP
        groups = _upcast(weight).unflatten(1, (-1, self.group))
        scales = _scale(groups, 7.5, -1).to(weight.dtype)
        codes = ((groups / scales).round().clamp(-8, 7) + 8).to(torch.uint8).flatten(1)
        return codes[:, 0::2] | codes[:, 1::2] << 4, scales[..., 0]

    def prepare(self) -> None:
        """Torch's kernels each want the weights in a layout of their own."""
        dtype, on_gpu = self.scales.dtype, self.codes.is_cuda
        self.has_kernel = dtype == torch.bfloat16 if on_gpu else dtype != torch.float64
        self.packed = None
        if self.has_kernel:
            if on_gpu:
                tiles = 8 if self.group == GROUP else 2
                weights = names.pack_int4(self.codes << 4 | self.codes >> 4, tiles)
            else:
                weights = names.pack_int4_for_cpu(unpack_int4(self.codes).int(), 1)
            self.packed = weights, torch.stack([self.scales.T, 0 * self.scales.T], -1).contiguous()

    def multiply(self, rows: Tensor) -> Tensor:
        # Under Dynamo, torch 2.11 says that it is exporting.
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return int4_linear(rows, self.codes, self.scales)
        if self.packed is None:
            return _upcast_int4_linear(rows, self.codes, self.scales)
        kernel = names.int4_mm if rows.is_cuda else names.int4_mm_for_cpu
        return kernel(rows.contiguous(), self.packed[0], self.group, self.packed[1])


_SCHEMES = {"int8": Int8Linear, "int4": Int4Linear, "fp8": Fp8Linear}


def quantise(module: nn.Module, scheme: str) -> tuple[int, int]:
    """Swaps the linear layers in place. Returns how many were swapped, and how many there are."""
    alignment = _SMALL_GROUP if scheme == "int4" else _ALIGNMENT
    made: dict[nn.Module, nn.Module | None] = {}
    for parent in list(module.modules()):
        for name, child in list(names.registries(parent)[2].items()):
            # Transformers' Conv1D is a linear layer with its weight transposed.
            is_conv1d = type(child).__name__ == "Conv1D" and hasattr(child, "nf")
            if type(child) is not nn.Linear and not is_conv1d:
                continue
            layer: torch.nn.Linear = child
            if layer not in made:
                weight = layer.weight.T.contiguous() if is_conv1d else layer.weight
                fits = not (weight.shape[0] % _ALIGNMENT or weight.shape[1] % alignment)
                made[layer] = (
                    _SCHEMES[scheme](weight, layer.bias).train(layer.training) if fits else None
                )
            parent.add_module(name, made[layer] or layer)
    return sum(new is not None for new in made.values()), len(made)


def prepare_all(module: nn.Module) -> None:
    for child in module.modules():
        if isinstance(child, QuantizedLinear):
            child.prepare()


def stored_bytes(module: nn.Module) -> int:
    """Parameters, and the codes and scales that stand in for some."""
    layers = (child for child in module.modules() if isinstance(child, QuantizedLinear))
    held = [*module.parameters(), *(t for layer in layers for t in (layer.codes, layer.scales))]
    return sum(tensor.numel() * tensor.element_size() for tensor in held)
