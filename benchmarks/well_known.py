"""Well-known models at their usual sizes, with random weights, as `well_known.py:NAME`."""

import torch
from torch import nn


class Hidden(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.encoder(x).last_hidden_state


def resnet50() -> tuple[nn.Module, tuple[torch.Tensor]]:
    import torchvision

    return torchvision.models.resnet50().eval(), (torch.randn(8, 3, 224, 224),)


def bert_base() -> tuple[nn.Module, tuple[torch.Tensor]]:
    from transformers import BertConfig, BertModel

    return Hidden(BertModel(BertConfig())).eval(), (torch.randint(5, 1000, (1, 128)),)


def vit_base() -> tuple[nn.Module, tuple[torch.Tensor]]:
    from transformers import ViTConfig, ViTModel

    return Hidden(ViTModel(ViTConfig())).eval(), (torch.randn(8, 3, 224, 224),)
