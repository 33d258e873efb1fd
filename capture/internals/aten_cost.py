"""The work in one ATen op, by arithmetic on its real or fake operands."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from crosspath.capture import flop_counts
from crosspath.capture.internals import collective_ops
from crosspath.records.kernels import Kernel

_NO_WORK = re.compile(
    r"empty|new_empty|_unsafe_view|lift_fresh$|_reinterpret|sym_|_assert_|unsafe_(split|chunk)"
    r"|wait_tensor$"
)
_COPIES = {
    *("clone", "copy", "_to_copy", "contiguous", "cat", "stack", "repeat", "constant_pad_nd"),
    *("convert_element_type", "device_put", "lift_fresh_copy", "slice_scatter", "select_scatter"),
    *("fill", "zero", "zeros", "ones", "full", "scalar_tensor", "flip", "roll"),
    *("_local_scalar_dense", "inductor_force_stride_order"),
}
_IGNORES_OPERAND = re.compile(r"(copy|fill|zero|normal|uniform|new_\w+|\w+_like)$")
_GATHERS = {"embedding", "index", "_unsafe_index", "index_select", "gather", "take"}
_SCATTERS = {"index_put", "_index_put_impl", "index_copy", "index_add", "scatter", "scatter_add"}
_MAKES_NO_SUMS = _GATHERS | _SCATTERS | {"arange", "iota"}
_MATMUL = re.compile(
    r"_?(int_|scaled_|grouped_|sparse_)*(add|badd)?b?m[mv](_v2|_plus_mm)?$|v?dot$|matmul$"
    r"|_addmm_activation|_?(mkl_|q|dyn_quant_)?(linear|matmul)(_pointwise|_4bit|_dynamic)?$"
    r"|_weight_int\dpack_mm|crosspath::int4_linear"
)
_CONVOLUTION = re.compile(r"_?(\w*convolution\w*|q?conv(\dd|_transpose\dd|_pointwise))$")
_ATTENTION = re.compile(r"scaled_dot_product|(flash|efficient|cudnn)_attention|flex_attention")


def op_name(op: Any) -> str:
    """`add` for aten.add.Tensor, and `mylib::scale` for an op from outside PyTorch."""
    name = getattr(op, "__name__", str(op)).partition(".")[0]
    space = getattr(op, "namespace", "aten")
    ours = ("aten", "prims", "inductor", "higher_order", "mkl", "mkldnn", "onednn")
    return name if space in (*ours, collective_ops.NAMESPACE) else f"{space}::{name}"


def does_work(op: Any) -> bool:
    """Views, bare allocations and questions about a tensor do none."""
    is_view = getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ())
    is_query = getattr(op, "namespace", "") in ("prim", "profiler")
    return not (is_view or is_query or _NO_WORK.match(op_name(op)))


def is_matmul(name: str) -> bool:
    return bool(_MATMUL.match(name) or _CONVOLUTION.match(name) or _ATTENTION.search(name))


def only_copies(name: str) -> bool:
    return name.removesuffix("_") in _COPIES or name.endswith(("_like", "_copy"))


def kernel_for(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Kernel:
    name = op_name(op)
    read, written = traffic(name, args, kwargs, result)
    copies = only_copies(name) and name != "index_copy"
    return Kernel(
        name=name,
        kind="copy" if copies else "library",
        library=None if copies else _library(op, name, _tensors(args)),
        bytes_read=read,
        bytes_written=written,
        flops=flops(op, args, kwargs, result),
        low_precision=_is_low_precision(name, _tensors(args)) if is_matmul(name) else None,
    )


def traffic(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> tuple[int, int]:
    """Bytes read and written, if each element that the op needs is touched once."""
    base = name.removesuffix("_")
    operands = _tensors([args, {key: value for key, value in kwargs.items() if key != "out"}])
    results = _tensors(result)
    if _ATTENTION.search(name) and "backward" not in name:
        results = results[:1]  # the others are kept for a backward pass, if they are filled at all
    written = sum(map(_bytes, results))
    if _IGNORES_OPERAND.match(base):
        operands = operands[1:]
    elif base in _SCATTERS and base != name:  # in place, so most of it is left alone
        operands, written = operands[1:], _bytes(operands[-1])
    sizes = list({id(tensor): _bytes(tensor) for tensor in operands}.values())
    if base in _GATHERS:
        sizes[0] = min(sizes[0], written)
    return sum(sizes), written


def flops(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int | None:
    """None for an op whose arithmetic we do not know."""
    name = op_name(op).removesuffix("_")
    operands, results = _tensors(args), _tensors(result)
    if only_copies(name) or name in _MAKES_NO_SUMS:
        return 0
    if not operands or not results:
        return None
    if is_matmul(name):
        return _matmul_flops(op, args, kwargs, result)
    if each := flop_counts.flops_an_element(name):
        return each * max(_count(operands[0].shape), _count(results[0].shape))
    if torch.Tag.pointwise in getattr(op, "tags", ()):
        return _count(results[0].shape)
    return None


def _matmul_flops(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> int | None:
    name, named = op_name(op).removesuffix("_"), _named(op, args, kwargs)
    operands, results = _tensors(args), _tensors(result)
    # Torch's counter includes the pairs that a causal kernel skips.
    if _ATTENTION.search(name):
        if not {"query", "key", "value"} <= named.keys():
            return None
        shapes = [_sizes(named[part].shape) for part in ("query", "key", "value")]
        return flop_counts.attention(shapes, bool(named.get("is_causal")), "backward" in name)
    if formula := flop_registry.get(getattr(op, "overloadpacket", None)):
        return int_hint(formula(*args, **kwargs, out_val=result))
    # Torch's counter lacks these: oneDNN's ops, and integer, packed and grouped matmuls.
    if _CONVOLUTION.match(name):
        spread = operands[0] if named.get("transposed") else results[0]
        weight = next((t for t in operands[1:] if t.ndim == operands[0].ndim), None)
        return None if weight is None else 2 * _count(spread.shape) * _count(weight.shape[1:])
    left = operands[1] if re.match(r"_?b?add", name) else operands[0]
    if "grouped" in name and results[0].ndim == 3 and left.ndim == 2:
        return 2 * _count(results[0].shape[1:]) * int_hint(left.shape[-1])
    return 2 * _count(results[0].shape) * int_hint(left.shape[-1])


def _is_low_precision(name: str, operands: list[Tensor]) -> bool:
    if name == "_scaled_mm" and operands[0].device.type == "cpu":
        return False  # no CPU multiplies in fp8, so torch upcasts both sides first
    return "int4pack" in name or (
        "::" not in name and any(x.element_size() == 1 for x in operands[:2])
    )


def _library(op: Any, name: str, operands: list[Tensor]) -> str:
    """On a GPU, the name of the launch later says more."""
    if collective_ops.kind_of(op):
        return "gloo" if operands[0].device.type == "cpu" else "NCCL"
    if "::" in name:
        return "custom op"
    if not operands or not is_matmul(name):
        return "ATen"
    if operands[0].device.type != "cpu":
        if "cudnn" in name or _CONVOLUTION.match(name):
            return "cuDNN"
        return "ATen" if _ATTENTION.search(name) or "pack_mm" in name else "cuBLAS"
    if "pointwise" in name or "mkldnn" in name:
        return "oneDNN"
    if _CONVOLUTION.match(name):
        return "oneDNN or ATen"  # torch chooses by shape, beneath the op that we can see
    if _ATTENTION.search(name) or "pack_mm" in name:
        return "ATen"
    if operands[0].dtype in (torch.float32, torch.float64):
        return "MKL" if torch.backends.mkl.is_available() else "BLAS"
    return "oneDNN or ATen"


def _named(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in op._schema.arguments] if hasattr(op, "_schema") else []
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _bytes(tensor: Tensor) -> int:
    """A broadcast axis takes no memory."""
    sizes = _sizes(tensor.shape)
    if tensor.layout == torch.strided and 0 not in sizes:
        sizes = [size for size, step in zip(sizes, _sizes(tensor.stride()), strict=True) if step]
    return math.prod(sizes) * tensor.element_size()


def _count(shape: Sequence[Any]) -> int:
    return math.prod(_sizes(shape))


def _sizes(shape: Sequence[Any]) -> list[int]:
    return [int_hint(size) for size in shape]


def int_hint(size: int | torch.SymInt) -> int:
    """A symbolic size as it was traced. Asking with int() would add a guard to the graph."""
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        raise flop_counts.UnknownSize
    return int(size.node.hint)
