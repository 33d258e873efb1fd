"""The knob `filled`: attention of a few queries reads only the keys that its mask shows.

A static KV cache has room for the longest text, and a fused kernel reads all of it under a mask.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_FUSED = F.scaled_dot_product_attention
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_QUERIES, _WIDEST_HEAD = 16, 256
# How often the op has run in this process. A graph from a cache is not rewritten again.
calls = 0


def over_filled_keys() -> AbstractContextManager[Any]:
    """Enter it around each call of a compiled model."""
    from crosspath.capture.internals.inductor_hooks import rewriting

    return rewriting(_rewrite)


class NoticingDecodeAttention(TorchFunctionMode):
    is_found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.is_found |= func is _FUSED and _is_decoding(_by_name(args, kwargs or {}), result)
        return result


def _by_name(args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, args, strict=False)) | kwargs


def _is_decoding(given: dict[str, Any], result: Tensor) -> bool:
    query, key, value, mask = map(given.get, _PARAMETERS[:4])
    assert isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)
    if mask is None or mask.dtype != torch.bool or given.get("dropout_p") or given.get("is_causal"):
        return False
    if result.requires_grad or result.dtype not in _DTYPES:
        return False
    if any(each.ndim != 4 or each.dtype != result.dtype for each in (query, key, value)):
        return False
    # A size that is not an int is dynamic, and may be any.
    if not all(isinstance(size, int) for size in (*query.shape[1:], key.shape[1])):
        return False
    is_small = 0 < query.shape[2] <= _MOST_QUERIES and query.shape[3] <= _WIDEST_HEAD
    is_matched = query.shape == result.shape and key.shape == value.shape
    return is_small and is_matched and key.shape[0] == query.shape[0]


def _rewrite(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_FUSED):
        given = _by_name(node.args, node.kwargs)
        examples = dict(fx.map_arg(given, _example))
        if not isinstance(given.get("scale"), fx.Node) and _is_decoding(examples, _example(node)):
            node.target = torch.ops.crosspath.attend_to_filled.default
            node.args, node.kwargs = (*map(given.get, (*_PARAMETERS[:4], "scale")),), {}


def _example(node: fx.Node) -> Any:
    return node.meta["example_value"]


@torch.library.custom_op("crosspath::attend_to_filled", mutates_args=())
def attend_to_filled(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    global calls
    calls += 1
    if not query.is_cpu:  # the host must not wait for the length, or no CUDA graph could hold it
        from crosspath.paths.transforms.decode_kernels import attend

        return attend(query, key, value, mask, scale)
    mask = mask.expand(*mask.shape[:-1], key.shape[2])
    seen = mask.reshape(-1, key.shape[2]).any(0).nonzero()
    if not len(seen):
        return query.new_zeros(query.shape)
    filled = slice(int(seen[0]), int(seen[-1]) + 1)
    operands = query, key[:, :, filled], value[:, :, filled], mask[..., filled]
    return _FUSED(*operands, scale=scale, enable_gqa=key.shape[1] != query.shape[1]).contiguous()


@attend_to_filled.register_fake
def _(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)
