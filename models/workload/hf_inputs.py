"""Random inputs for a transformers model, shaped by its config."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError
from crosspath.records.case import HF_SIZES

# For a network such as ResNet, whose config names no size.
_IMAGE_SIZE = 224


class InputMaker:
    def __init__(
        self, name: str, config: Any, model_class: Any, preprocessor: Callable[[str], Any]
    ) -> None:
        """`preprocessor` loads the checkpoint's own by its Auto class's name, or gives None."""
        self._name, self._config, self._class = name, config, model_class
        self._preprocessor = preprocessor
        listed = list(inspect.signature(model_class.forward).parameters.values())[1:]
        self.parameters = [
            p.name for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in listed)
        self.main = model_class.main_input_name
        self.has_decoder = "decoder_input_ids" in self.parameters
        # A model joined from two, such as TrOCR, has a config for each.
        self._encoder = getattr(config, "encoder", None) or config
        self._decoder = getattr(config, "decoder", None) or config.get_text_config()

    @property
    def takes_seq(self) -> bool:
        fixed = self.main == "pixel_values" or self._spectrogram() is not None
        return self.has_decoder or not fixed

    def switches(self) -> dict[str, Any]:
        """The arguments that are not tensors."""
        return {"use_cache": False} if getattr(self._decoder, "use_cache", False) else {}

    def tensors(self, batch: int, seq: int | None) -> dict[str, Tensor]:
        seq = self._checked_seq(seq)
        if self.main == "input_ids":
            made = self._text(batch, seq)
        elif self.main == "pixel_values":
            made = {self.main: self._pixels(batch)}
        elif self.main in ("input_features", "input_values") and (shape := self._audio(seq)):
            made = {self.main: torch.randn(batch, *shape)}
        else:
            raise CrosspathError(
                f"{self._name} takes {self.main}, which crosspath cannot make for it.",
                "Give its inputs with --inputs FILE.",
            )
        made |= self._masks(made)
        if self.has_decoder:
            made["decoder_input_ids"] = torch.randint(self._decoder.vocab_size, (batch, seq))
        return made

    def _checked_seq(self, seq: int | None) -> int:
        configs = [self._decoder] if self.has_decoder else []
        configs += [self._encoder.get_text_config()] if self.main == "input_ids" else []
        names = ("max_position_embeddings", "max_target_positions")
        limits = [getattr(config, name, None) for config in configs for name in names]
        longest = min((limit for limit in limits if limit and limit > 0), default=None)
        if seq and longest and seq > longest:
            raise CrosspathError(
                f"seq={seq} is more than the {longest} positions of {self._name}.",
                "Set a shorter seq.",
            )
        return seq or min(filter(None, [HF_SIZES["seq"], longest]))

    def _text(self, batch: int, seq: int) -> dict[str, Tensor]:
        text = self._encoder.get_text_config()
        made = {"input_ids": torch.randint(text.vocab_size, (batch, seq))}
        if self.has_decoder and getattr(text, "eos_token_id", None) in range(text.vocab_size):
            made["input_ids"][:, -1] = text.eos_token_id  # BART's classifier reads this token
        if "attention_mask" in self.parameters:
            made["attention_mask"] = torch.ones(batch, seq, dtype=torch.int64)
        if self._gets_token_types(text):
            # A pair of texts, as a reranker is given.
            is_second = (torch.arange(seq) >= seq // 2) & (getattr(text, "type_vocab_size", 0) > 1)
            made["token_type_ids"] = is_second.long().repeat(batch, 1)
        # CLIP needs an image beside its text. A model that generates can do without.
        if "pixel_values" in self.parameters and not self._class.can_generate():
            made["pixel_values"] = self._pixels(batch)
        return made

    def _gets_token_types(self, text: Any) -> bool:
        """An exported graph has only the inputs that it was given, so it gets the tokenizer's."""
        is_named = "token_type_ids" in self.parameters
        if (tokenizer := self._preprocessor("AutoTokenizer")) is not None:
            return "token_type_ids" in tokenizer.model_input_names and (is_named or self._takes_any)
        return is_named and getattr(text, "type_vocab_size", 0) > 1

    def _masks(self, made: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those that a processor gives with padded images or audio."""
        if "pixel_values" in made and "pixel_mask" in self.parameters:
            batch, *_, height, width = made["pixel_values"].shape
            return {"pixel_mask": torch.ones(batch, height, width, dtype=torch.int64)}
        is_audio = self.main in ("input_features", "input_values")
        if is_audio and "attention_mask" in self.parameters:
            extractor = self._preprocessor("AutoFeatureExtractor")
            if getattr(extractor, "return_attention_mask", False):
                audio = made[self.main]
                frames = audio.shape[-1 if hasattr(self._encoder, "num_mel_bins") else 1]
                return {"attention_mask": torch.ones(len(audio), frames, dtype=torch.int32)}
        return {}

    def _pixels(self, batch: int) -> Tensor:
        vision = getattr(self._config, "vision_config", None) or self._encoder
        size = getattr(vision, "image_size", None) or _IMAGE_SIZE
        height, width = (size, size) if isinstance(size, int) else size
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        return torch.randn(batch, *frames, getattr(vision, "num_channels", 3), height, width)

    def _audio(self, frames: int) -> tuple[int, ...] | None:
        config = self._encoder
        if fixed := self._spectrogram():
            return fixed
        if hasattr(config, "conv_stride"):  # a waveform that its convolutions turn into `frames`
            samples = frames
            layers = zip(config.conv_kernel, config.conv_stride, strict=True)
            for kernel, stride in reversed(list(layers)):
                samples = (samples - 1) * stride + kernel
            return (samples,)
        names = ("input_feat_per_channel", "feature_projection_input_dim")
        return next(((frames, getattr(config, n)) for n in names if hasattr(config, n)), None)

    def _spectrogram(self) -> tuple[int, int] | None:
        """Its shape, for a model that takes only one."""
        config = self._encoder
        if not hasattr(config, "num_mel_bins"):
            return None
        if hasattr(config, "max_source_positions"):  # Whisper, whose convolutions halve the frames
            return config.num_mel_bins, 2 * config.max_source_positions
        return (config.max_length, config.num_mel_bins) if hasattr(config, "max_length") else None
