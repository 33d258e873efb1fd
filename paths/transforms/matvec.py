"""The knob `matvec`: a linear layer on one row streams its weight through a kernel of ours.

Decoding one text is bound by reading the weights. The kernel starts to read its weight while the
kernels ahead of it still run.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A row of the weight has to fit in one program's registers.
_LONGEST_ROW_BYTES = 65_536
# How often the op has run in this process. A graph from a cache is not rewritten again.
calls = 0


def streaming_weights() -> AbstractContextManager[Any]:
    """Enter it around each call of a compiled model."""
    from crosspath.capture.internals.inductor_hooks import rewriting

    return rewriting(_rewrite)


def _rewrite(graph: fx.Graph) -> None:
    linear = graph.find_nodes(op="call_function", target=F.linear)
    # All are chosen first, since a rewritten layer no longer counts as a reader of a tied weight.
    for node in [node for node in linear if _is_on_one_row(node)]:
        node.target, node.args = torch.ops.crosspath.matvec.default, (*node.args, None)[:3]


def _is_on_one_row(node: fx.Node) -> bool:
    if node.kwargs or not isinstance(held := node.args[1], fx.Node):
        return False
    # The kernel reads its weight before the kernels ahead of it end, so none may write to it.
    if held.op != "placeholder" or any(u.target not in (F.linear, F.embedding) for u in held.users):
        return False
    examples: Any = fx.map_arg((node, *node.args), lambda each: each.meta["example_value"])
    result, x, weight = examples[:3]
    if not all(isinstance(size, int) for size in (*x.shape, *weight.shape)):
        return False
    if result.requires_grad or result.dtype not in _DTYPES or weight.ndim != 2:
        return False
    is_plain = all(each is None or each.dtype == result.dtype for each in examples)
    is_short = 0 < x.numel() * x.element_size() <= _LONGEST_ROW_BYTES
    return is_plain and is_short and x.numel() == x.shape[-1] and weight.is_contiguous()


@torch.library.custom_op("crosspath::matvec", mutates_args=())
def matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    from crosspath.paths.transforms.matvec_kernel import multiply

    global calls
    calls += 1
    return multiply(x, weight, bias)


@matvec.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))
