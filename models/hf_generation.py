"""A transformers decoder as a `DecodeStep`.

The library's cache classes change between releases, and none of them exports. Its attention
interface is stable, so the cache lives in an attention function of ours, and the library runs as if
it had none. A mask of four axes reaches that function untouched, and so carries the cache's slots.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from crosspath.base.errors import CrosspathError
from crosspath.models.decode import KVCache
from crosspath.models.generation import PAD, DecodeStep, attend_with_cache
from crosspath.records.case import ModelSpec

_CACHED, _PROBING, _MASKING = "crosspath_cached", "crosspath_probing", "crosspath_masking"
_KNOWN_LAYERS = {"full_attention", "sliding_attention"}


def refuse_undrivable(spec: ModelSpec, config: Any, model_class: Any) -> None:
    """What its config tells, before any weight is fetched."""
    name, how = spec.name, spec.decoding
    if config.is_encoder_decoder and not (how and how.generates and not how.lengths):
        refuse(name, "it is an encoder-decoder, which only `generate` takes, with no sweep of seq")
    tokens = "decoder_input_ids" if config.is_encoder_decoder else "input_ids"
    takes = inspect.signature(model_class.forward).parameters
    if not model_class.can_generate() or tokens not in takes:
        refuse(name, f"{model_class.__name__} does not generate text from tokens")
    if model_class.main_input_name not in ("input_ids", "input_features"):
        refuse(name, f"it starts from {model_class.main_input_name}")
    other = set(getattr(config.get_text_config(), "layer_types", None) or ()) - _KNOWN_LAYERS
    if other or getattr(model_class, "_is_stateful", False):
        kind = min(other, default="state-space or recurrent")
        refuse(name, f"its {kind} layers keep a state of their own")
    if not (config.is_encoder_decoder or model_class.is_backend_compatible()):
        refuse(
            name, "its attention has a cache of its own, outside transformers' attention interface"
        )


def refuse(name: str, why: str) -> None:
    raise CrosspathError(
        f"crosspath cannot decode with {name}: {why}.",
        "`crosspath run` takes one forward pass of it.",
    )


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    window = options.get("sliding_window") or module.window_of_mask
    settings = options.get("scaling"), window, options.get("softcap")
    cache = module.get_submodule("kv_cache")
    return attend_with_cache(cache, (q, k, v), mask[:, 0, :, 0], *settings).transpose(1, 2), None


def _window_as_a_mask(local_size: int | None = None, **_: Any) -> Tensor:
    return torch.empty(1, 1, 1, local_size or 0)


def _note_window(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Some layers have their sliding window only in their mask, which the step replaces."""
    module.window_of_mask = mask.shape[-1] if isinstance(mask, Tensor) else 0
    return q.transpose(1, 2), None


transformers.AttentionInterface.register(_CACHED, _attend)
transformers.AttentionInterface.register(_MASKING, _note_window)
transformers.AttentionMaskInterface.register(_MASKING, _window_as_a_mask)


class TransformersStep(DecodeStep):
    def __init__(self, name: str, model: Any, batch: int, context: int) -> None:
        super().__init__(model, batch, context)
        self.own_attention = model.config._attn_implementation
        self.keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

        def probe(
            module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
        ) -> Any:
            extra = [key for key in ("s_aux", "position_bias") if options.get(key) is not None]
            is_ours = isinstance(mask, Tensor) and mask.dtype == torch.int64
            if extra or not is_ours or k.shape != v.shape or hasattr(module, "kv_cache"):
                refuse(name, "its attention is not plain attention over one cache a layer")
            module.kv_cache = KVCache(batch, k.shape[1], context, k.shape[3])
            return q.transpose(1, 2), None

        transformers.AttentionInterface.register(_PROBING, probe)
        model.set_attn_implementation(_PROBING)
        with torch.no_grad():
            self.last_logits(self.picked, self.length, self.length)
        if not any(isinstance(module, KVCache) for module in model.modules()):
            refuse(name, "it has no attention layer that transformers' interface reaches")
        with self.as_it_came(_MASKING), torch.no_grad():
            mask = torch.ones_like(self.picked)
            self._logits(self.picked, 1, position_ids=self.length, attention_mask=mask)

    def last_logits(self, tokens: Tensor, positions: Tensor, slots: Tensor, *_: Tensor) -> Tensor:
        given = {"position_ids": positions, "attention_mask": slots[:, None, :, None]}
        return self._logits(tokens, 1, **given)[:, 0]

    def plain_logits(self, tokens: Tensor, last: int, row: int = 0) -> Tensor:
        # Only the plainest attention has a soft cap in every release.
        is_capped = getattr(self.model.config.get_text_config(), "attn_logit_softcapping", None)
        with self.as_it_came("eager" if is_capped else None):
            return self._logits(tokens, last)

    @contextlib.contextmanager
    def as_it_came(self, attention: str | None = None) -> Iterator[None]:
        self.model.set_attn_implementation(attention or self.own_attention)
        try:
            yield
        finally:
            self.model.set_attn_implementation(_CACHED)

    def own_generate(self, prompt: Tensor, **options: Any) -> Any:
        mask = (prompt != PAD).long()
        return self.model.generate(prompt.clamp(min=0), attention_mask=mask, **options)

    def _logits(self, tokens: Tensor, last: int, **given: Any) -> Tensor:
        kept = {"logits_to_keep": last} if self.keeps_logits else {}
        return self.model(input_ids=tokens, use_cache=False, **given, **kept).logits[:, -last:]
