"""A transformers encoder-decoder, such as T5 or Whisper, as an encoder and a `DecodeStep`.

As for a decoder, the library runs as if it had no cache, with an attention function of ours. The
encoder's graph gives each cross-attention's keys and values, and each step takes them as inputs.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.models.decode import KVCache
from crosspath.models.generation import PAD, DecodeStep
from crosspath.models.hf_generation import refuse

_OURS = "crosspath_encoder_decoder"


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """`route` gives the keys, the values and the mask that this attention is really to have."""
    k, v, mask = options["route"](module, k, v, options.get("position_bias"))
    # ONNX Runtime's attention does not broadcast a mask over the queries.
    mask = mask if mask is None else mask.expand(-1, -1, q.shape[2], -1)
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=options.get("scaling"))
    return out.transpose(1, 2), None


transformers.AttentionInterface.register(_OURS, _attend)


def _masked(visible: Tensor, bias: Tensor | None) -> Tensor:
    return visible if bias is None else bias.masked_fill(~visible, -torch.inf)


class Encoder(nn.Module):
    """Gives the keys and values of each layer, and for a text, which of its places are real."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, source: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        memory: list[Tensor] = []

        def within(module: Any, k: Tensor, v: Tensor, bias: Tensor | None) -> Any:
            return k, v, bias if mask is None else _masked(mask[:, None, None] > 0, bias)

        def keep(module: Any, k: Tensor, v: Tensor, bias: Tensor | None) -> Any:
            if not module.is_causal:
                memory.extend((k.contiguous(), v.contiguous()))
            return k[:, :, :1], v[:, :, :1], None

        states = self.model.get_encoder()(source, route=within)[0]
        # Only the projections of this pass are used, so a compiler drops the rest of it.
        start = torch.zeros(len(source), 1, dtype=torch.int64, device=source.device)
        self.model.get_decoder()(start, encoder_hidden_states=states, use_cache=False, route=keep)
        return (*memory, *([] if mask is None else [mask > 0]))


class EncoderDecoderStep(DecodeStep):
    def __init__(self, name: str, model: Any, source: dict[str, Tensor], context: int) -> None:
        batch = len(next(iter(source.values())))
        super().__init__(model, batch, context)
        self.own_attention = model.config._attn_implementation
        self.has_positions = "decoder_position_ids" in inspect.signature(model.forward).parameters
        # Not the step's own buffers, which are its state.
        self.given, self.tables = nn.Module(), nn.Module()
        for key, tensor in source.items():
            self.given.register_buffer(key, tensor)
        layers: list[Any] = []

        def note(module: Any, k: Tensor, v: Tensor, bias: Tensor | None) -> Any:
            if module.is_causal:
                module.kv_cache = KVCache(batch, k.shape[1], context, k.shape[3])
                if bias is not None and not hasattr(self.tables, "bias"):
                    self.tables.bias = nn.Buffer(module.compute_bias(context, context)[0])
            else:
                module.place_in_memory = 2 * len(layers)
                layers.append(module)
            return k, v, None

        self._use(_OURS)
        try:
            with torch.no_grad():
                self._logits(self.picked, self.length, note)
        except (AttributeError, KeyError) as error:
            refuse(name, f"its attention does not pass on what it is given ({error})")
        if not layers:
            refuse(name, "it has no cross-attention that transformers' interface reaches")

    def encoder(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        return Encoder(self.model), tuple(self.given.buffers())

    def last_logits(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, *memory: Tensor
    ) -> Tensor:
        places = torch.arange(self.text.shape[1], device=slots.device)
        table = getattr(self.tables, "bias", None)
        bias = None if table is None else table[:, slots].transpose(0, 1)
        earlier = _masked(places <= slots[:, None, :, None], bias)
        real = memory[-1][:, None, None] if len(memory) % 2 else None

        def route(module: Any, k: Tensor, v: Tensor, _: Tensor | None) -> Any:
            if module.is_causal:
                return *module.kv_cache(k, v, slots), earlier
            return memory[module.place_in_memory], memory[module.place_in_memory + 1], real

        return self._logits(tokens, positions, route)

    def plain_logits(self, tokens: Tensor, last: int, row: int = 0) -> Tensor:
        source = {key: x[row : row + len(tokens)] for key, x in self.given.named_buffers()}
        with self.as_it_came():
            return self.model(**source, decoder_input_ids=tokens, use_cache=False).logits[:, -last:]

    def own_generate(self, prompt: Tensor, **options: Any) -> Any:
        """Whisper's own adds its rules for long sounds and for time stamps."""
        start = prompt[:, prompt[0] != PAD]
        options |= {"decoder_input_ids": start, "decoder_start_token_id": int(start[0, 0])}
        source = dict(self.given.named_buffers())
        return transformers.GenerationMixin.generate(self.model, **source, **options)

    @contextlib.contextmanager
    def as_it_came(self) -> Iterator[None]:
        self._use(self.own_attention)
        try:
            yield
        finally:
            self._use(_OURS)

    def _use(self, attention: str) -> None:
        """T5's two stacks each have a copy of the config."""
        for part in (self.model, self.model.get_encoder(), self.model.get_decoder()):
            part.set_attn_implementation(attention)

    def _logits(self, tokens: Tensor, positions: Tensor, route: Any) -> Tensor:
        """One place of zeros stands in for the encoder's states, whose projections go unused."""
        embedding = self.model.get_decoder().get_input_embeddings().weight
        states = embedding.new_zeros(len(tokens), 1, embedding.shape[1])
        given = {"decoder_position_ids": positions} if self.has_positions else {}
        return self.model(
            encoder_outputs=(states,),
            decoder_input_ids=tokens,
            use_cache=False,
            route=route,
            **given,
        ).logits[:, -1]
