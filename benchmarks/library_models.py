"""The scoreboard's models that have no form of their own, as `library_models.py:NAME`."""

from typing import Any

import torch
from torch import nn

Built = tuple[Any, ...]


def unet() -> Built:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
    )
    return model.eval(), (torch.randn(1, 4, 32, 32), torch.tensor([500]), torch.randn(1, 16, 64))


def vae() -> Built:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return model.eval(), (torch.randn(1, 3, 64, 64),)


def dit() -> Built:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=4, attention_head_dim=32, num_layers=2)
    return model.eval(), (torch.randn(1, 4, 32, 32), torch.tensor([500]), torch.tensor([7]))


def _adapted(model: nn.Module, adapter: Any, **switches: bool) -> Built:
    from peft import get_peft_model

    inputs = {"input_ids": torch.randint(1000, (1, 64)), **switches}
    return get_peft_model(model, adapter).eval(), (), inputs


def lora_llama() -> Built:
    from peft import LoraConfig
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
    )
    # By default an adapter starts by adding nothing.
    adapter = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return _adapted(LlamaForCausalLM(config), adapter, use_cache=False)


def ia3_roberta() -> Built:
    from peft import IA3Config
    from transformers import RobertaConfig, RobertaForSequenceClassification

    model = RobertaForSequenceClassification(RobertaConfig(num_hidden_layers=2))
    return _adapted(model, IA3Config(task_type="SEQ_CLS", init_ia3_weights=False))


def transformer() -> Built:
    model = nn.Transformer(num_encoder_layers=2, num_decoder_layers=2, batch_first=True)
    mask = {"tgt_mask": model.generate_square_subsequent_mask(32), "tgt_is_causal": True}
    return model.eval(), (torch.randn(2, 48, 512), torch.randn(2, 32, 512)), mask


class Tagger(nn.Module):
    def __init__(self, recurrent: nn.Module) -> None:
        super().__init__()
        self.embed, self.recurrent, self.head = nn.Embedding(1000, 64), recurrent, nn.Linear(128, 9)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
        hidden, state = self.recurrent(self.embed(tokens))
        return self.head(hidden), state


def lstm() -> Built:
    recurrent = nn.LSTM(64, 128, num_layers=2, batch_first=True)
    return Tagger(recurrent).eval(), (torch.randint(1000, (4, 16)),)


def gru() -> Built:
    recurrent = nn.GRU(64, 64, batch_first=True, bidirectional=True)
    return Tagger(recurrent).eval(), (torch.randint(1000, (4, 16)),)


def flex_attention() -> Built:
    from torch.nn.attention import flex_attention as flex

    def alibi(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return score - (query - key).abs() / (head + 8)

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.project = nn.Linear(256, 768)

        def forward(self, x: torch.Tensor, mask: flex.BlockMask) -> Any:
            q, k, v = self.project(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
            return flex.flex_attention(q, k, v, alibi, mask)

    causal = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, "cpu")
    return Attention().eval(), (torch.randn(1, 256, 256), causal)
