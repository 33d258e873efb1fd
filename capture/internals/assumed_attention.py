"""Torch chooses an attention kernel by asking the GPU. With none there, this chooses as it does."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from crosspath.records.chips import Chip

_aten = torch.ops.aten
_MASK_ALIGNMENT = 8


class AssumedAttention:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        # The ops that were chosen.
        self.chosen: dict[str, None] = {}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it overrides a kernel
            for key in ("AutogradCUDA", "CUDA"):
                library.impl("scaled_dot_product_attention", self._attend, key)
        try:
            yield
        finally:
            library._destroy()

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        operands, mask = (query, key, value), attn_mask
        kernel = self._choose(*operands, mask, is_causal)
        self.chosen[kernel] = None
        if mask is not None and mask.dtype == torch.bool:
            # cuDNN is given a finite number, since it turns a row of -inf into NaN.
            seen, hidden = (
                torch.scalar_tensor(fill, dtype=query.dtype, device=query.device)
                for fill in (0.0, -65504.0 if kernel == "cuDNN" else -torch.inf)
            )
            mask = torch.where(mask, seen, hidden)
        settings = (dropout_p, is_causal)
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        if kernel == "cuDNN":
            op = _aten._scaled_dot_product_cudnn_attention
            return op(*operands, mask, trains, *settings, scale=scale)[0]
        if kernel == "flash":
            return _aten._scaled_dot_product_flash_attention(*operands, *settings, scale=scale)[0]
        if kernel == "memory-efficient":
            mask = mask if mask is None else _aligned(mask).expand(*query.shape[:3], key.shape[2])
            op = _aten._scaled_dot_product_efficient_attention
            return op(*operands, mask, trains, *settings, scale=scale)[0]
        unfused = _aten._scaled_dot_product_attention_math
        return unfused(*operands, mask, *settings, scale=scale, enable_gqa=enable_gqa)[0]

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> str:
        operands = (q, k, v)
        if any(x.ndim != 4 or x.stride(-1) != 1 or x.shape[0] != q.shape[0] for x in operands):
            return "unfused"
        is_half, size = q.dtype in (torch.float16, torch.bfloat16), q.shape[-1]
        if size % (8 if is_half else 4) or q.dtype == torch.float64:
            return "unfused"
        if is_half and size <= 256:
            if self._chip.generated_as >= 90 and k.shape[2] > 1:
                return "cuDNN"
            if mask is None and size == v.shape[-1] and (not causal or q.shape[2] == k.shape[2]):
                return "flash"
        is_dense = mask is None or mask.stride(-1) == 1
        return "memory-efficient" if q.shape[1] == k.shape[1] and is_dense else "unfused"


def _aligned(mask: Tensor) -> Tensor:
    if all(stride % _MASK_ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    keys = mask.shape[-1]
    return F.pad(mask, (0, _MASK_ALIGNMENT - keys % _MASK_ALIGNMENT))[..., :keys]
