"""Each reference block against the same layer from transformers, with the same weights."""

import importlib

import pytest
import torch
import transformers
from transformers.models.bert import modeling_bert
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama

import crosspath
from crosspath.models import attention, attention_naive, bert, gpt2, llama, mlp, rmsnorm, t5, vit


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def copy_weights(theirs, ours, names):
    for their_name, our_name in names.items():
        theirs.get_submodule(their_name).load_state_dict(ours.get_submodule(our_name).state_dict())
    return theirs.eval()


def first(output):
    return output[0] if isinstance(output, tuple) else output


def causal_mask(seq):
    return torch.full((1, 1, seq, seq), -torch.inf).triu(1)


def llama_config():
    return transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": llama.ROPE_BASE},
        attn_implementation="eager",
    )


def test_llama_matches_the_decoder_layer_and_its_rotary_embedding():
    ours, (x, cos, sin) = llama.build(dim=64, seq=9, batch=2, heads=4, kv_heads=2, hidden=96)
    names = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    names |= {f"self_attn.{n[0]}_proj": n for n in ("query", "key", "value", "out")}
    names |= {f"mlp.{n}_proj": f"mlp.{n}" for n in ("gate", "up", "down")}
    theirs = copy_weights(modeling_llama.LlamaDecoderLayer(llama_config(), 0), ours, names)
    rotary = modeling_llama.LlamaRotaryEmbedding(llama_config())(x, torch.arange(9)[None])
    expected = theirs(x, attention_mask=causal_mask(9), position_embeddings=rotary)
    torch.testing.assert_close(ours(x, cos, sin), first(expected))


def test_mlp_matches_llamas():
    ours, (x,) = mlp.build(dim=64, hidden=96)
    names = {f"{n}_proj": n for n in ("gate", "up", "down")}
    theirs = copy_weights(modeling_llama.LlamaMLP(llama_config()), ours, names)
    torch.testing.assert_close(ours(x), theirs(x))


def test_rmsnorm_matches_llamas():
    ours, (x,) = rmsnorm.build(dim=64)
    theirs = copy_weights(modeling_llama.LlamaRMSNorm(64, eps=1e-5), ours, {"": ""})
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("block", [attention, attention_naive])
def test_attention_matches_llamas(block):
    ours, (q, k, v) = block.build(dim=64, heads=4, seq=9, batch=2)
    owner = torch.nn.Module().eval()
    owner.num_key_value_groups = 1
    expected, _ = modeling_llama.eager_attention_forward(owner, q, k, v, causal_mask(9), 16**-0.5)
    torch.testing.assert_close(ours(q, k, v), expected.transpose(1, 2))


def test_gpt2_matches_its_block():
    ours, (x,) = gpt2.build(dim=64, heads=4, seq=9, batch=2)
    config = transformers.GPT2Config(n_embd=64, n_head=4, attn_implementation="eager")
    names = {"ln_1": "attention_norm", "ln_2": "mlp_norm"}
    theirs = copy_weights(modeling_gpt2.GPT2Block(config, 0), ours, names)
    linears = {"attn.c_attn": "qkv", "attn.c_proj": "out", "mlp.c_fc": "up", "mlp.c_proj": "down"}
    for their_name, our_name in linears.items():
        linear = ours.get_submodule(our_name)
        theirs.get_submodule(their_name).load_state_dict(
            {"weight": linear.weight.T, "bias": linear.bias}
        )
    torch.testing.assert_close(ours(x), first(theirs(x, attention_mask=causal_mask(9))))


def test_bert_matches_its_layer_under_padding():
    ours, (x, is_token) = bert.build(dim=64, heads=4, seq=9, batch=3)
    assert not is_token.all()
    config = transformers.BertConfig(
        hidden_size=64, num_attention_heads=4, intermediate_size=256, attn_implementation="eager"
    )
    names = {f"attention.self.{n}": n for n in ("query", "key", "value")}
    names |= {"attention.output.dense": "out", "attention.output.LayerNorm": "attention_norm"}
    names |= {"intermediate.dense": "up", "output.dense": "down", "output.LayerNorm": "mlp_norm"}
    theirs = copy_weights(modeling_bert.BertLayer(config), ours, names)
    mask = torch.where(is_token, 0, -torch.inf)[:, None, None]
    torch.testing.assert_close(ours(x, is_token), first(theirs(x, attention_mask=mask)))


def test_vit_matches_a_one_layer_model():
    ours, (pixels,) = vit.build(dim=64, heads=4, image=32, patch=8)
    config = transformers.ViTConfig(
        hidden_size=64,
        num_attention_heads=4,
        intermediate_size=256,
        num_hidden_layers=1,
        image_size=32,
        patch_size=8,
    )
    theirs = transformers.ViTModel(config, add_pooling_layer=False).eval()
    theirs.layernorm = torch.nn.Identity()
    theirs.embeddings.cls_token.copy_(ours.class_token)
    theirs.embeddings.position_embeddings.copy_(ours.positions)
    # transformers has renamed these between releases, but kept their order.
    for kind in (torch.nn.Conv2d, torch.nn.Linear, torch.nn.LayerNorm):
        of_kind = ([m for m in model.modules() if isinstance(m, kind)] for model in (theirs, ours))
        for their_module, our_module in zip(*of_kind, strict=True):
            their_module.load_state_dict(our_module.state_dict())
    torch.testing.assert_close(ours(pixels), theirs(pixels).last_hidden_state)


def test_t5_matches_a_one_layer_decoder_beyond_the_exact_buckets():
    ours, (x, encoded) = t5.build(dim=64, heads=4, seq=150, source=7, batch=2)
    config = transformers.T5Config(
        d_model=64, d_kv=16, num_heads=4, d_ff=256, num_layers=1, vocab_size=8
    )
    decoder = transformers.T5Model(config).eval().decoder
    decoder.final_layer_norm = torch.nn.Identity()
    names = {f"{i}.layer_norm": f"{n}_norm" for i, n in enumerate(("self", "cross", "mlp"))}
    for part in ("query", "key", "value", "out"):
        names[f"0.SelfAttention.{part[0]}"] = f"self_attention.{part}"
        names[f"1.EncDecAttention.{part[0]}"] = f"cross_attention.{part}"
    names["0.SelfAttention.relative_attention_bias"] = "position_bias"
    names |= {"2.DenseReluDense.wi": "up", "2.DenseReluDense.wo": "down"}
    copy_weights(decoder.block[0].layer, ours, names)
    expected = decoder(inputs_embeds=x, encoder_hidden_states=encoded, use_cache=False)
    torch.testing.assert_close(ours(x, encoded), expected.last_hidden_state)


@pytest.mark.parametrize("block", crosspath.list_models(), ids=lambda block: block.name)
def test_every_listed_block_builds_at_its_listed_sizes(block):
    with torch.device("meta"):
        module, args = importlib.import_module(block.module).build(**block.sizes)
        assert first(module(*args)).shape[0] == block.sizes["batch"]
    if block.name == "llama-8b":
        assert sum(p.numel() for p in module.parameters()) == 218_112_000
