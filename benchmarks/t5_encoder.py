"""A T5 checkpoint's encoder, which overflows in float16, as a model for `tune --allow-error`.

crosspath tune benchmarks/t5_encoder.py --device cuda --allow-error 0.01
"""

import torch
from transformers import AutoTokenizer, T5EncoderModel

TEXT = (
    "Translate English to German: The river rises in the hills, runs past three towns, and "
    "reaches the sea after four hundred miles. "
)


def build(name: str = "google/flan-t5-small", batch: int = 64, seq: int = 256) -> tuple:
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(TEXT * seq).input_ids)
    rows = torch.stack([ids[start : start + seq] for start in range(batch)])
    return T5EncoderModel.from_pretrained(name, dtype=torch.float32).eval(), (rows,)
