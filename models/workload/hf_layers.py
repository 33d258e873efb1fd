"""`--set layers=N` on a transformers config, whose every family names its stacks differently."""

import itertools
from collections.abc import Iterator
from typing import Any

import transformers

_COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "num_encoder_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
    "encoder_num_hidden_layers",
    "decoder_num_hidden_layers",
    "n_layer",
    "n_layers",
    "depth",
)


def stack_depths(config: Any) -> list[int]:
    """The number of layers in each stack. A stage of a convolutional network is a stack."""
    depths: list[int] = []
    for part in _parts(config):
        depths += _stages(part) or _counts(part).values()
    return depths


def set_layers(config: Any, layers: int) -> None:
    for part in _parts(config):
        if stages := _stages(part):  # its `num_layers`, if any, counts the stages
            part.depths = [layers] * len(stages)
            continue
        counts = _counts(part)
        for name, value in list(vars(part).items()):
            # Such as `layer_types`, which says which layers have a sliding window.
            if "layer" in name and isinstance(value, list) and len(value) in counts.values():
                setattr(part, name, list(itertools.islice(itertools.cycle(value), layers)))
        for name in counts:
            setattr(part, name, layers)


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _parts(value)


def _stages(config: Any) -> list[int]:
    depths = vars(config).get("depths")
    return list(depths) if isinstance(depths, list | tuple) else []


def _counts(config: Any) -> dict[str, int]:
    names = (*_COUNTS, config.attribute_map.get("num_hidden_layers"))
    return {k: v for k, v in vars(config).items() if k in names and type(v) is int and v > 0}
