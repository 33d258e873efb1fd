"""Plain ops that stand in during export, where the model's own would not get past PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from crosspath.capture.internals import flex

FLEX_NOTE = "flex_attention is written out as plain ops, which hold every score and skip no block"
_EXACT_IN_FLOAT32 = 2**24


@contextlib.contextmanager
def export_workarounds(used: Callable[[str | None], None]) -> Iterator[None]:
    """`used` is called for each, with what a row should say about it, if anything."""

    def attend(*given: Any) -> Any:
        used(FLEX_NOTE)
        return _flex_attention(*given)

    with flex.computed_by(attend), _ExportWorkarounds(used):
        yield


def without_block_masks(program: ExportedProgram) -> ExportedProgram:
    """Nothing reads the tables of blocks any more, and ONNX lacks the ops that make them."""
    program = program.run_decompositions({})
    checks = torch.ops.aten._assert_tensor_metadata.default
    for node in program.graph.find_nodes(op="call_function", target=checks):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


class _ExportWorkarounds(TorchFunctionMode):
    def __init__(self, used: Callable[[str | None], None]) -> None:
        self._used = used

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.histc, Tensor.histc) and args and _counts_integers(*args, **kwargs):
            self._used(None)  # only CUDA takes integers here
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        result = func(*args, **kwargs)
        if func is torch.lstm:
            # Unless it goes through oneDNN, torch's decomposition gives the state an extra axis.
            first = next(arg for arg in args if isinstance(arg, tuple | list))
            state = (new.reshape(old.shape) for new, old in zip(result[1:], first, strict=True))
            return result[0], *state
        return result


def _counts_integers(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> bool:
    return not x.is_floating_point() and -_EXACT_IN_FLOAT32 < min < max < _EXACT_IN_FLOAT32


def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask_mod: Any, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The two functions work element by element, so positions that broadcast can replace vmap."""
    wide = torch.promote_types(query.dtype, torch.float32)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(group, 1) for each in (key, value))
    scores = query.to(wide) @ key.to(wide).mT * scale
    places = [
        torch.arange(size, device=query.device).reshape([-1 if i == axis else 1 for i in range(4)])
        for axis, size in enumerate(scores.shape)
    ]
    changed = score_mod(scores, *places).to(wide).expand_as(scores)
    scores = changed.masked_fill(~mask_mod(*places), -math.inf)
    largest = scores.amax(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(largest == -math.inf, 0)
    in_base_2 = (each / math.log(2) for each in (scores.logsumexp(-1), largest[..., 0]))
    return weights.to(query.dtype) @ value, next(in_base_2), next(in_base_2)
