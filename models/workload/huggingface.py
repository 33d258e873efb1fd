"""`hf:ID`: a transformers text model, with inputs made for it."""

from typing import Any

import torch
import transformers
from torch import nn

from crosspath.errors import CrosspathError, first_line
from crosspath.models.workload.workload import Inputs


def load_model(source: str, with_weights: bool) -> nn.Module:
    # Only the worker that fetches the weights asks the hub; the others find its download.
    where = {"local_files_only": not with_weights, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(source, **where)
        model_class = _model_class(config)
        if model_class.main_input_name != "input_ids":
            raise CrosspathError(
                f"hf:{source} takes {model_class.main_input_name}, and inputs are made only for "
                "text models.",
                "Load it in a FILE.py whose build() returns (module, args, kwargs).",
            )
        if with_weights:
            return model_class.from_pretrained(source, dtype=torch.float32, **where)
        return model_class(config).eval()
    except (OSError, ValueError) as error:
        raise CrosspathError(
            f"hf:{source} could not be loaded: {first_line(error)}",
            "Check the ID, and that this machine can reach the hub or has the model cached.",
        ) from error


def make_inputs(config: Any, batch: int, seq: int) -> Inputs:
    text = config.get_text_config()
    longest = getattr(text, "max_position_embeddings", None) or seq
    if seq > longest > 0:
        raise CrosspathError(
            f"seq={seq} is more than this model's {longest} positions.", "Set a shorter seq."
        )
    kwargs: dict[str, Any] = {
        "input_ids": torch.randint(text.vocab_size, (batch, seq)),
        "attention_mask": torch.ones(batch, seq, dtype=torch.int64),
    }
    if getattr(config, "is_encoder_decoder", False):
        kwargs["decoder_input_ids"] = torch.randint(text.vocab_size, (batch, seq))
    if getattr(text, "use_cache", False):
        kwargs["use_cache"] = False
    return Inputs((), kwargs)


def _model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, so that its head is part of the model."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    if type(config) not in transformers.MODEL_MAPPING:
        raise ValueError(f"transformers has no model class for {config.model_type!r}")
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found
