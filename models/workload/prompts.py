"""A language model's prompts as tokens, and the workload that decodes from them."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice, takewhile
from typing import Any

import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError, first_line
from crosspath.base.notices import Notice, notice
from crosspath.models.generation import PAD, PICKED, DecodeStep, LlamaStep
from crosspath.models.workload import encoder_inputs
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.records.case import USUAL_PROMPT, ModelSpec

# Fused attention kernels want the cache's length to be a multiple of this.
_ALIGNMENT = 16
# A step this far from the model's own pass, in float32, is not that model.
_ANOTHER_MODEL = 1e-2
_POSITIONS = ("max_position_embeddings", "max_target_positions")
# The settings that change a greedy text, each with the value at which it does nothing.
_CHANGING_THE_TEXT = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), ()),
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id"), ()),
}


class Prompts:
    """`config` is a transformers model's, and None for llama-model."""

    def __init__(self, spec: ModelSpec, sizes: Mapping[str, Any], config: Any, seed: int) -> None:
        assert spec.decoding
        self._spec, self._how, self._seed, self._config = spec, spec.decoding, seed, config
        text = config and config.get_text_config()
        self._vocabulary = text.vocab_size if config else sizes["vocab"]
        self.tokenizer = _tokenizer(spec) if self._how.prompts else None
        self._settings = _generation_settings(spec, config)
        self.batch = max(sizes["batch"], len(self._how.prompts))
        # What an encoder reads. `rows` are then the decoder's first tokens.
        self._source: dict[str, Tensor] = {}
        self._is_noise = False
        listens = hasattr(config, "num_mel_bins")
        if listens:
            files = [prompt for prompt in self._how.prompts if prompt != USUAL_PROMPT]
            self._source = encoder_inputs.sound_source(spec, config, files, self.batch, seed)
            self._is_noise = not files
        else:
            given = [self._encoded(prompt) for prompt in self._how.prompts]
            self.rows = list(islice(cycle(given), self.batch)) or self.random(sizes["seq"])
            if config and config.is_encoder_decoder:
                self._source = encoder_inputs.text_source(self.rows)
        self.prompt_tokens = None if listens else max(map(len, self.rows))
        if self._source:
            self.rows = [encoder_inputs.first_tokens(self._settings)] * self.batch
        self.longest = max(*map(len, self.rows), *self._how.lengths, 0)
        limits = (getattr(text, key, None) for key in _POSITIONS)
        most = self._most = next(filter(None, limits), None)
        if most and self.longest + self._how.new_tokens > most:
            raise CrosspathError(
                f"a prompt of {self.longest} tokens and {self._how.new_tokens} new ones are more "
                f"than the {most} positions of {spec.name}.",
                "Give a shorter prompt, or fewer --new-tokens.",
            )

    def random(self, length: int) -> list[list[int]]:
        draw = torch.Generator().manual_seed(self._seed + length)
        return torch.randint(
            self._vocabulary, (self.batch, length), generator=draw, device="cpu"
        ).tolist()

    def text_of(self, tokens: Sequence[int]) -> str:
        """Up to a token that ends a text. With no tokenizer, the tokens' numbers."""
        if self.tokenizer is None:
            return " ".join(map(str, tokens))
        ends = self.ends(self.tokenizer)
        return self.tokenizer.decode(list(takewhile(lambda token: token not in ends, tokens)))

    def ends(self, tokenizer: Any) -> list[int]:
        ends = self._settings.get("eos_token_id", tokenizer.eos_token_id)
        return [] if ends is None else ends if isinstance(ends, list) else [ends]

    def notices(self) -> list[Notice]:
        dropped = [
            name
            for name, neutral in _CHANGING_THE_TEXT.items()
            if self._settings.get(name, neutral) not in (neutral, [])
        ]
        found = [notice("generation-settings", names=dropped)] if dropped else []
        return [*found, notice("noise")] if self._is_noise else found

    def workload(self, model: Any, with_values: bool) -> Workload:
        if with_values and self._source and self._settings.get("is_multilingual"):
            languages = model.detect_language(*self._source.values()).tolist()
            self.rows = [encoder_inputs.first_tokens(self._settings, each) for each in languages]
        how, step = self._how, self._step(model).eval()
        prompt = left_padded(self.rows)
        if how.generates:
            return Workload(step, Inputs((prompt,)), tokens=self.batch * how.new_tokens)
        if with_values:
            # What ships can be filled to its end, and so has to be the model that far.
            longest = self.random(step.text.shape[1] - 1) if how.for_export else self.rows
            self._read(step, left_padded(longest))
        example = Inputs((step.picked.clone(),))
        if not how.for_export:
            return Workload(step, example, tokens=self.batch)
        step.empty()
        step.raises_when_full = True
        calls = [Inputs((prompt,)), continuing(prompt), example.fresh()]
        return Workload(step, example, calls, tokens=self.batch)

    @torch.no_grad()
    def _read(self, step: DecodeStep, prompt: Tensor) -> None:
        """Every path is judged against the step, so the step is judged against the model."""
        logits, own = step(prompt), step.plain_logits(prompt.clamp(min=0), 1)[:, 0]
        unpadded = (prompt != PAD).all(1)
        error = float((logits - own)[unpadded].norm() / own.norm())
        if error > _ANOTHER_MODEL:
            raise CrosspathError(
                f"crosspath cannot decode with {self._spec.name}: over a static cache, its "
                f"logits after {prompt.shape[1]} tokens are {error:.0%} off its own forward pass.",
                "`crosspath run` takes one forward pass of it.",
            )

    def _step(self, model: Any) -> DecodeStep:
        context = -(-(self.longest + self._how.new_tokens + 1) // _ALIGNMENT) * _ALIGNMENT
        if self._config is None:
            return LlamaStep(model, self.batch, context)
        from crosspath.models.hf_encoder_decoder import EncoderDecoderStep
        from crosspath.models.hf_generation import TransformersStep

        context = min(context, (self._most or context) + 1)
        if self._source:
            return EncoderDecoderStep(self._spec.name, model, self._source, context)
        return TransformersStep(self._spec.name, model, self.batch, context)

    def _encoded(self, prompt: str) -> list[int]:
        tokenizer: Any = self.tokenizer
        if self._how.chat and not tokenizer.chat_template:
            raise CrosspathError(f"{self._spec.name} has no chat template.", "Leave --chat out.")
        if self._how.chat:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(prompt, add_special_tokens=not self._how.chat)["input_ids"]
        if not tokens or max(tokens) >= self._vocabulary:
            raise CrosspathError(
                f"the tokenizer of {self._spec.name} gives no tokens that the model has.",
                "Check its tokenizer's files, or use random tokens with --set seq=N.",
            )
        return tokens


def left_padded(rows: Sequence[Sequence[int]]) -> Tensor:
    """At least two wide, so that a compiler can tell a prompt from a step."""
    width = max(2, *map(len, rows))
    return torch.tensor([[PAD] * (width - len(row)) + list(row) for row in rows])


def continuing(prompt: Tensor, *memory: Tensor) -> Inputs:
    return Inputs((prompt.new_full((len(prompt), 1), PICKED), *memory))


def _generation_settings(spec: ModelSpec, config: Any) -> dict[str, Any]:
    """Those that the checkpoint's own `generate` would follow."""
    if config is None:
        return {}
    from transformers import GenerationConfig

    try:
        found = GenerationConfig.from_pretrained(spec.source)
    except OSError:  # it has no file of them
        found = GenerationConfig.from_model_config(config)
    return {name: value for name, value in found.to_dict().items() if value is not None}


def _tokenizer(spec: ModelSpec) -> Any:
    fix = "Use random tokens instead: leave --prompt out, and give --set seq=N."
    if spec.kind != "hf":
        raise CrosspathError(f"{spec.name} has no tokenizer.", fix)
    import transformers

    from crosspath.models.workload.huggingface import knows_no_words

    try:
        found = transformers.AutoTokenizer.from_pretrained(
            spec.source, trust_remote_code=spec.remote_code
        )
    except Exception as error:
        why = first_line(error).rstrip(".")
        raise CrosspathError(f"{spec.name} has no tokenizer that loads: {why}.", fix) from error
    if knows_no_words(found):
        raise CrosspathError(f"{spec.name} has no tokenizer.", fix)
    return found
