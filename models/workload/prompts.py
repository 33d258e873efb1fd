"""A language model's prompts as tokens, and the workload that decodes from them."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from crosspath.base.cases import Recipe
from crosspath.base.errors import CrosspathError, first_line
from crosspath.models.generation import PAD, PICKED, DecodeStep, LlamaStep
from crosspath.models.workload.workload import Inputs, Workload

# Fused attention kernels want the cache's length to be a multiple of this.
_ALIGNMENT = 16


class Prompts:
    """`config` is a transformers model's, and None for llama-model."""

    def __init__(self, recipe: Recipe, sizes: Mapping[str, Any], config: Any, seed: int) -> None:
        assert recipe.decoding
        self._recipe, self._how, self._seed, self._config = recipe, recipe.decoding, seed, config
        text = config and config.get_text_config()
        self._vocabulary = text.vocab_size if config else sizes["vocab"]
        self.tokenizer = _tokenizer(recipe) if self._how.prompts else None
        given = [self._encoded(prompt) for prompt in self._how.prompts]
        self.batch = max(sizes["batch"], len(given))
        self.rows = list(islice(cycle(given), self.batch)) or self.random(sizes["seq"])
        self.longest = max(*map(len, self.rows), *self._how.lengths, 0)
        most = getattr(text, "max_position_embeddings", None)
        if most and self.longest + self._how.new_tokens > most:
            raise CrosspathError(
                f"a prompt of {self.longest} tokens and {self._how.new_tokens} new ones are more "
                f"than the {most} positions of {recipe.name}.",
                "Give a shorter prompt, or fewer --new-tokens.",
            )

    def random(self, length: int) -> list[list[int]]:
        draw = torch.Generator().manual_seed(self._seed + length)
        return torch.randint(
            self._vocabulary, (self.batch, length), generator=draw, device="cpu"
        ).tolist()

    def text_of(self, tokens: Sequence[int]) -> str:
        """Up to the end-of-text token. With no tokenizer, the tokens' numbers."""
        if self.tokenizer is None:
            return " ".join(map(str, tokens))
        end = self.tokenizer.eos_token_id
        return self.tokenizer.decode(tokens[: tokens.index(end)] if end in tokens else tokens)

    def workload(self, model: Any, with_values: bool) -> Workload:
        how, step = self._how, self._step(model).eval()
        prompt = left_padded(self.rows)
        if how.generates:
            return Workload(step, Inputs((prompt,)), tokens=self.batch * how.new_tokens)
        if with_values:
            with torch.no_grad():
                step(prompt)
        return Workload(step, Inputs((step.picked.clone(),)), tokens=self.batch)

    def _step(self, model: Any) -> DecodeStep:
        context = -(-(self.longest + self._how.new_tokens + 1) // _ALIGNMENT) * _ALIGNMENT
        if self._config is None:
            return LlamaStep(model, self.batch, context)
        from crosspath.models.hf_generation import TransformersStep

        most = getattr(self._config.get_text_config(), "max_position_embeddings", None) or context
        return TransformersStep(self._recipe.name, model, self.batch, min(context, most + 1))

    def _encoded(self, prompt: str) -> list[int]:
        tokenizer: Any = self.tokenizer
        if self._how.chat and not tokenizer.chat_template:
            raise CrosspathError(f"{self._recipe.name} has no chat template.", "Leave --chat out.")
        if self._how.chat:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(prompt, add_special_tokens=not self._how.chat)["input_ids"]
        if not tokens or max(tokens) >= self._vocabulary:
            raise CrosspathError(
                f"the tokenizer of {self._recipe.name} gives no tokens that the model has.",
                "Check its tokenizer's files, or use random tokens with --set seq=N.",
            )
        return tokens


def left_padded(rows: Sequence[Sequence[int]]) -> Tensor:
    """At least two wide, so that a compiler can tell a prompt from a step."""
    width = max(2, *map(len, rows))
    return torch.tensor([[PAD] * (width - len(row)) + list(row) for row in rows])


def continuing(prompt: Tensor) -> Inputs:
    return Inputs((prompt.new_full((len(prompt), 1), PICKED),))


def _tokenizer(recipe: Recipe) -> Any:
    fix = "Use random tokens instead: leave --prompt out, and give --set seq=N."
    if recipe.kind != "hf":
        raise CrosspathError(f"{recipe.name} has no tokenizer.", fix)
    import transformers

    try:
        found = transformers.AutoTokenizer.from_pretrained(
            recipe.source, trust_remote_code=recipe.remote_code
        )
    except Exception as error:
        why = first_line(error).rstrip(".")
        raise CrosspathError(f"{recipe.name} has no tokenizer that loads: {why}.", fix) from error
    # With no files for one, transformers makes a tokenizer that knows only its special tokens.
    if len(found) <= len(found.all_special_tokens) + 1:
        raise CrosspathError(f"{recipe.name} has no tokenizer.", fix)
    return found
