"""What an encoder-decoder reads, a text or a sound, and the tokens that its decoder starts with."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy
import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError, first_line
from crosspath.records.case import ModelSpec


def text_source(rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    width = max(map(len, rows))
    return {
        "input_ids": torch.tensor([[*row, *[0] * (width - len(row))] for row in rows]),
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows]),
    }


def sound_source(
    spec: ModelSpec, config: Any, files: Sequence[str], batch: int, seed: int
) -> dict[str, Tensor]:
    """With no files, noise."""
    if not files:
        shape = batch, config.num_mel_bins, 2 * config.max_source_positions
        draw = torch.Generator().manual_seed(seed)
        return {"input_features": torch.randn(shape, generator=draw, device="cpu")}
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(spec.source)
    sounds = [_read_sound(file, extractor.sampling_rate, extractor.n_samples) for file in files]
    with torch.device("cpu"):
        made = extractor(list(islice(cycle(sounds), batch)), sampling_rate=extractor.sampling_rate)
        return {"input_features": torch.tensor(numpy.array(made["input_features"]))}


def _read_sound(file: str, rate: int, most: int) -> numpy.ndarray:
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    try:
        own_rate, samples = wavfile.read(file)
    except (OSError, ValueError, EOFError) as error:
        raise CrosspathError(
            f"the prompt {file!r} is not a WAV file that can be read: {first_line(error)}.",
            "This model listens, so give --prompt FILE.wav.",
        ) from error
    if len(samples) * rate > most * own_rate:
        raise CrosspathError(f"{file} is longer than {most / rate:g} s.", "Give a part of it.")
    sound = samples.astype(numpy.float64)
    if samples.dtype.kind in "iu":
        kind = numpy.iinfo(samples.dtype)
        sound = 2 * (sound - kind.min) / (kind.max - kind.min + 1) - 1
    return resample_poly(sound.reshape(len(sound), -1).mean(1), rate, own_rate)


def first_tokens(settings: Mapping[str, Any], language: int | None = None) -> list[int]:
    """Whisper's are followed by a language, its task, and that it is to write no time stamps."""
    tokens = [settings.get("decoder_start_token_id", 0)]
    if settings.get("is_multilingual") and "task_to_id" in settings:
        tokens += [
            language or settings["lang_to_id"]["<|en|>"],
            settings["task_to_id"]["transcribe"],
        ]
    if "no_timestamps_token_id" in settings:
        tokens.append(settings["no_timestamps_token_id"])
    return tokens
