"""Which transformers architectures the `xla` path gets right, from tiny random configurations."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import torch
import transformers
from tabulate import tabulate
from torch import nn

from crosspath.base.errors import first_line
from crosspath.models.workload import snapshot
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Target, Unsupported
from crosspath.paths.xla.path import prepare
from crosspath.verify.judge import Tolerance, judge, overall, worst_error
from crosspath.verify.oracle import Oracle

BATCH, LENGTH, VOCABULARY = 2, 12, 128
LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
STACK = LAYERS | {"intermediate_size": 96}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = STACK | TOKENS
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2}
LOCAL_EXPERTS = ROUTED | {"num_local_experts": 4}
EXPERTS = ROUTED | {"num_experts": 4, "moe_intermediate_size": 32}
GROUPED_EXPERTS = ROUTED | {
    "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}  # fmt: skip
LATENT_ATTENTION = {
    "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8, "v_head_dim": 16,
}  # fmt: skip
T5 = TOKENS | {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
BART = TOKENS | {
    "d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96,
    "decoder_start_token_id": 1,
}  # fmt: skip
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}
WAVES = STACK | {
    "conv_dim": (16, 16), "conv_kernel": (10, 3), "conv_stride": (5, 2),
    "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4,
}  # fmt: skip

# For each class that builds them, model types and what makes each one tiny.
ARCHITECTURES: dict[str, dict[str, dict[str, Any]]] = {
    "AutoModelForCausalLM": {
        "gpt2": LAYERS | TOKENS,
        "gpt_neox": ENCODER,
        "opt": LAYERS | TOKENS | {"ffn_dim": 96, "word_embed_proj_dim": 64},
        "bloom": LAYERS | TOKENS,
        "falcon": LAYERS | TOKENS,
        "llama": DECODER,
        "mistral": DECODER | {"sliding_window": 4},
        "qwen2": DECODER,
        "qwen3": DECODER,
        "gemma2": WINDOWED,
        "gemma3_text": WINDOWED,
        "phi3": DECODER,
        "olmo2": DECODER,
        "granite": DECODER,
        "cohere2": WINDOWED,
        "smollm3": DECODER,
        "mamba2": TOKENS | {
            "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16,
            "state_size": 8, "n_groups": 1, "chunk_size": 8,
        },
        "mixtral": DECODER | LOCAL_EXPERTS,
        "qwen2_moe": DECODER | EXPERTS | {"shared_expert_intermediate_size": 32},
        "qwen3_moe": DECODER | EXPERTS,
        "olmoe": DECODER | EXPERTS,
        "granitemoe": DECODER | LOCAL_EXPERTS,
        "glm4_moe": DECODER | GROUPED_EXPERTS,
        "deepseek_v3": ENCODER | GROUPED_EXPERTS | LATENT_ATTENTION,
        "gpt_oss": WINDOWED | LOCAL_EXPERTS,
        "llama4_text": DECODER | LOCAL_EXPERTS | {"intermediate_size_mlp": 96},
    },
    "AutoModelForMaskedLM": {
        "bert": ENCODER,
        "roberta": ENCODER,
        "distilbert": LAYERS | TOKENS | {"hidden_dim": 96},
        "deberta-v2": ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        "modernbert": ENCODER | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    },
    "AutoModelForSeq2SeqLM": {"t5": T5, "bart": BART, "pegasus": BART},
    "AutoModelForImageClassification": {
        "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
        "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 32, "initializer_range": 0.4},
        "vit": PATCHES | STACK,
        "dinov2": PATCHES,
        "swin": {
            "image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4],
            "window_size": 4,
        },
    },
    "AutoModelForSemanticSegmentation": {
        "segformer": {"hidden_sizes": [8, 16, 40, 64], "depths": [1] * 4, "decoder_hidden_size": 16}
    },
    "AutoModelForSpeechSeq2Seq": {"whisper": BART | {"max_source_positions": 16}},
    "AutoModelForCTC": {"wav2vec2": WAVES, "hubert": WAVES},
}  # fmt: skip
CHECKPOINTS = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "resnet": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "whisper": "openai/whisper-tiny",
}
_BUILDERS = {name: builder for builder, names in ARCHITECTURES.items() for name in names}
_NOT_TRIED = ("build", "eager", "export")


@dataclass
class Row:
    status: str
    reason: str | None
    stage: str
    error: float | None = None
    reference: str | None = None


def build(name: str, pretrained: bool) -> nn.Module:
    builder = getattr(transformers, _BUILDERS[name])
    if pretrained:
        return builder.from_pretrained(CHECKPOINTS[name], dtype=torch.float32)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[_BUILDERS[name]][name])
    return builder.from_config(config).eval()


def make_inputs(model: Any) -> Inputs:
    config, kind = model.config, model.main_input_name
    given: dict[str, Any] = {}
    if kind == "input_ids":
        given[kind] = torch.randint(3, config.vocab_size, (BATCH, LENGTH))
        lengths = LENGTH - 3 * torch.arange(BATCH)  # so that padding is masked too
        given["attention_mask"] = (torch.arange(LENGTH) < lengths[:, None]).long()
    elif kind == "pixel_values":
        size = getattr(config, "image_size", 64)
        given[kind] = torch.randn(BATCH, 3, size, size)
    elif kind == "input_features":
        given[kind] = torch.randn(BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    else:
        given[kind] = torch.randn(BATCH, 400)
    if getattr(config, "is_encoder_decoder", False):
        given["decoder_input_ids"] = torch.randint(3, config.vocab_size, (BATCH, LENGTH))
    if getattr(config, "use_cache", False):
        given["use_cache"] = False
    return Inputs((), given)


@torch.no_grad()
def try_architecture(name: str, pretrained: bool = False) -> Row:
    stages = ["build"]
    target = Target(torch.device("cpu"), "float32", enter=stages.append)
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.manual_seed(0)
            model = build(name, pretrained)
            workload, file = Workload(model, make_inputs(model)), Path(folder) / "snapshot"
            snapshot.save_snapshot(workload, file)
            stages.append("eager")
            reference = Oracle(workload, file, target).reference()
            snapshot.load_snapshot(workload, file, "cpu")
            compiled = prepare(workload, target)
            outcome = compiled.read(compiled.call(compiled.bind(workload.inputs.fresh())))
        except Exception as error:
            status = "unsupported" if isinstance(error, Unsupported) else "failed"
            return Row(status, first_line(error), stages[-1])
        checks = judge(outcome, reference.expected(1), Tolerance("float32"), 1)
    return Row(*overall(checks), stages[-1], worst_error(checks), reference.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; all of them by default")
    parser.add_argument("--checkpoints", action="store_true", help="download real weights")
    flags = parser.parse_args()
    known = CHECKPOINTS if flags.checkpoints else _BUILDERS
    if unknown := [name for name in flags.names if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from: {', '.join(known)}")
    transformers.logging.set_verbosity_error()
    rows, lines = [], []
    for name in flags.names or known:
        start = time.perf_counter()
        row = try_architecture(name, flags.checkpoints)
        jax.clear_caches()
        print(f"{name}: {row.status} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        status = f"failed in {row.stage}" if row.status == "failed" else row.status
        label = CHECKPOINTS[name] if flags.checkpoints else name
        rows.append(row)
        lines.append([label, status, row.error, row.reference, row.reason])
    print(tabulate(lines, ["model", "xla", "error", "reference", "reason"], "github", ".1e"))
    exported = Counter(row.status for row in rows if row.stage not in _NOT_TRIED)
    print(
        f"\ntorch {torch.__version__}, jax {jax.__version__}, transformers "
        f"{transformers.__version__}, with its default implementations.\n"
        f"torch.export accepts {exported.total()} of {len(rows)}; xla is ok on {exported['ok']}."
    )


if __name__ == "__main__":
    main()
