"""Eager with the plainest float32 sums. No user names it: it shows what those can cost a model."""

from typing import Any

import torch
from torch import Tensor

from crosspath.capture.internals.names import TorchDispatchMode
from crosspath.paths.contract import Compiled, Target, Workload
from crosspath.paths.eager import Eager

aten = torch.ops.aten


def _running_sums(x: Tensor, dim: int) -> Tensor:
    """Torch's own are added in pairs, or in float64."""
    return torch.from_numpy(x.detach().cpu().numpy().cumsum(dim, dtype="float32")).to(x.device)


def _sum(x: Tensor, dims: list[int] | None = None, *_: Any, **__: Any) -> Tensor:
    dims = dims or list(range(x.ndim))
    terms = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    return _running_sums(terms, 0)[-1]


def _mean(x: Tensor, dims: list[int] | None = None, *_: Any, **__: Any) -> Tensor:
    total = _sum(x, dims)
    return total / (x.numel() // total.numel())


def _normalised(rows: Tensor, eps: float) -> Tensor:
    """With the variance from one pass over each row."""
    mean, squares = (_mean(each, [1])[:, None] for each in (rows, rows * rows))
    return (rows - mean) / (squares - mean * mean + eps).sqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Tensor:
    rows = x.reshape(-1, torch.Size(shape).numel())
    return _affine(_normalised(rows, eps).view(x.shape), weight, bias, shape)


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Tensor:
    batch, channels, _, groups, eps = sizes
    normalised = _normalised(x.reshape(batch * groups, -1), eps)
    return _affine(normalised.view(batch, channels, -1), weight, bias, [channels, 1])


_PLAINLY: dict[Any, Any] = {
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.cumsum.default: lambda x, dim, **_: _running_sums(x, dim),
    aten.native_layer_norm.default: _layer_norm,
    aten.native_group_norm.default: _group_norm,
}


class _AddingPlainly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _PLAINLY and args[0].ndim and args[0].numel():
            first = result[0] if isinstance(result, tuple) else result
            if args[0].dtype == first.dtype == torch.float32:
                first.copy_(_PLAINLY[func](*args, **(kwargs or {})).reshape(first.shape))
        return result


def prepare(workload: Workload, target: Target) -> Compiled:
    def model(*args: Any, **kwargs: Any) -> Any:
        with _AddingPlainly():
            return workload.module(*args, **kwargs)

    return Eager(workload, target, model)
