"""`timm:NAME` and `torchvision:NAME`: a model as its library builds it, and random images."""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from crosspath.base.errors import CrosspathError, first_line, suggest
from crosspath.base.notices import Notice, notice
from crosspath.models.workload.workload import Inputs
from crosspath.records.case import ModelSpec

# For a torchvision model whose weights name no size.
_SIZE, _FRAMES = 256, 16
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class VisionModel:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._name = spec, spec.source
        self._is_timm = spec.kind == "timm"
        self._library: Any = importlib.import_module(
            "timm" if self._is_timm else "torchvision.models"
        )
        known = self._library.list_models()
        known += self._library.list_pretrained() if self._is_timm else []
        if self._name not in known:
            raise CrosspathError(
                f"{spec.kind} has no model {self._name!r}.{suggest(self._name, known)}",
                f"{self._library.__name__}.list_models() has the names.",
            )

    def inputs(self, sizes: Mapping[str, Any]) -> Inputs:
        batch, size = sizes["batch"], sizes["size"]
        if self._is_timm:
            config = self._library.get_pretrained_cfg(self._name)
            channels, *usual = config.input_size if config else (3, 224, 224)
            return Inputs((torch.randn(batch, channels, *([size] * 2 if size else usual)),), {})
        task = self._library.get_model_builder(self._name).__module__.split(".")[2]
        weights = getattr(self._library.get_model_weights(self._name), "DEFAULT", None)
        size = size or getattr(weights and weights.transforms(), "crop_size", [_SIZE])[0]
        shape = (batch, 3, _FRAMES, size, size) if task == "video" else (batch, 3, size, size)
        if task == "detection":
            return Inputs(([image.clone() for image in torch.rand(shape)],), {})
        return Inputs(tuple(torch.randn(shape) for _ in range(1 + (task == "optical_flow"))), {})

    def load(self, sizes: Mapping[str, Any], with_weights: bool) -> tuple[nn.Module, list[Notice]]:
        spec = self._spec
        try:
            module = self._build(sizes["size"], with_weights).eval()
        except OSError as error:
            raise CrosspathError(
                f"the weights of {spec.name} could not be loaded: {first_line(error)}",
                "Pass --random-weights to build it without them.",
            ) from error
        if with_weights and spec.random_weights:
            _keep_the_signal(module, self.inputs({**sizes, "batch": 2}))
        return module, [notice("random-vision-weights")] if spec.random_weights else []

    def _build(self, size: int | None, with_weights: bool) -> nn.Module:
        pretrained = not self._spec.random_weights
        if self._is_timm:
            config = self._library.get_pretrained_cfg(self._name)
            resized = {"img_size": size} if size and config and config.fixed_input_size else {}
            return self._library.create_model(self._name, pretrained and with_weights, **resized)
        builder = self._library.get_model_builder(self._name)
        if pretrained:  # in every worker, because torchvision's weights decide some of its layers
            return builder(weights="DEFAULT", progress=False)
        has_backbone = "weights_backbone" in inspect.signature(builder).parameters
        return builder(**{"weights_backbone": None} if has_backbone else {})


@torch.no_grad()
def _keep_the_signal(module: nn.Module, inputs: Inputs) -> None:
    """As initialised, many give zeros whatever the input, and any compiler would be right."""
    for name, parameter in module.named_parameters():
        if name.endswith("weight") and not parameter.any():
            parameter.normal_(std=0.02 if parameter.ndim > 1 else 0.5)
    norms = {norm: norm.momentum for norm in module.modules() if isinstance(norm, _BATCH_NORMS)}
    for norm in norms:
        norm.train().momentum = 1
    module(*inputs.args)
    for norm, momentum in norms.items():
        norm.eval().momentum = momentum
