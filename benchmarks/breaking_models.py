"""Small random copies of library models that break the graph, for following_advice.py."""

import torch
import transformers

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
ENCODER_DECODER = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
ENCODER_DECODER |= {"encoder_layers": 2, "decoder_layers": 2}


def tokens(length):
    return torch.randint(3, 30, (2, length))


def text(size):
    return {"input_ids": tokens(8 * size), "attention_mask": torch.ones(2, 8 * size).long()}


# Each gives the model, and its keyword arguments at a size.
def wav2vec2():
    config = transformers.Wav2Vec2Config(
        conv_dim=(16, 16),
        conv_kernel=(10, 3),
        conv_stride=(5, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        **SMALL,
    )
    return transformers.Wav2Vec2ForCTC(config).train(), lambda size: {
        "input_values": torch.randn(2, 500 * size),
        "attention_mask": torch.ones(2, 500 * size).long(),
        "labels": tokens(6),
    }


def whisper():
    config = transformers.WhisperConfig(
        vocab_size=99,
        num_mel_bins=8,
        max_source_positions=50,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        apply_spec_augment=True,
        **ENCODER_DECODER,
    )
    return transformers.WhisperForConditionalGeneration(config).train(), lambda size: {
        "input_features": torch.randn(2, 8, 100),
        "labels": tokens(8 * size),
    }


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    shallow = ENCODER_DECODER | {"encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=5, **shallow)
    return transformers.DetrForObjectDetection(config).train(), lambda size: {
        "pixel_values": torch.randn(1, 3, 16 * size, 32),
        "labels": [{"class_labels": torch.tensor([1, 0]), "boxes": torch.rand(2, 4) / 2 + 0.1}],
    }


def longformer():
    config = transformers.LongformerConfig(vocab_size=99, attention_window=8, **SMALL)
    return transformers.LongformerModel(config).eval(), text


def llama_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = transformers.LlamaConfig(vocab_size=99, rope_parameters=rope, **SMALL)
    return transformers.LlamaForCausalLM(config).eval(), text


def vilt():
    config = transformers.ViltConfig(vocab_size=99, image_size=32, patch_size=16, **SMALL)
    return transformers.ViltModel(config).eval(), lambda size: {
        **text(size),
        "pixel_values": torch.randn(2, 3, 32, 32),
    }
