"""Each serving block against transformers or a plain loop, with the same weights."""

import copy
import inspect
import math

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.profiler import profile

import crosspath
from crosspath.engine.model_specs import parse_specs
from crosspath.models import decode, llama, llama_model, moe, paged_attention, sampler, speculative
from crosspath.models.workload.loader import ModelLoader

SMALL = {"dim": 64, "heads": 4, "kv_heads": 2, "hidden": 96}
# transformers is renaming this parameter.
THEIR_PARAMETERS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in THEIR_PARAMETERS else "past_key_values"
TOKENS = {
    "decode": 3,
    "llama-model": 3 * 64,
    "moe": 3 * 8,
    "paged-attention": 3,
    "sampler": 3,
    "speculative": 3 * 5,
}


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def make(name, **params):
    return ModelLoader(*parse_specs(name, params), seed=0).make()


def their_llama(layers, vocab=8, **others):
    """transformers' Llama with our layers, and with our modules for those named in `others`."""
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=len(layers),
        vocab_size=vocab,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": llama.ROPE_BASE},
        attn_implementation="eager",
    )
    theirs = transformers.LlamaForCausalLM(config).eval()
    names = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    names |= {f"self_attn.{n[0]}_proj": n for n in ("query", "key", "value", "out")}
    names |= {f"mlp.{n}_proj": f"mlp.{n}" for n in ("gate", "up", "down")}
    for their_layer, layer in zip(theirs.model.layers, layers, strict=True):
        for their_name, name in names.items():
            their_layer.get_submodule(their_name).weight.copy_(layer.get_submodule(name).weight)
    theirs.lm_head = others.pop("lm_head", theirs.lm_head)
    for name, module in others.items():
        setattr(theirs.model, name, module)
    return theirs


def their_cache(cache, row, length):
    past = transformers.DynamicCache()
    past.update(cache.keys[None, row, :, :length], cache.values[None, row, :, :length], 0)
    return past


def test_decode_matches_llama_on_a_growing_cache_and_writes_only_its_positions():
    ours, (x, positions) = decode.build(**SMALL, context=9, batch=3, max_batch=4, max_context=12)
    theirs = their_llama([ours], norm=torch.nn.Identity()).model
    assert len(positions.unique()) == 3
    expected_cache = copy.deepcopy(ours.cache)
    pasts = [their_cache(expected_cache, row, int(positions[row])) for row in range(3)]
    for step in range(3):
        x = torch.randn_like(x)
        expected = [
            theirs(inputs_embeds=x[None, row], **{CACHE: past}).last_hidden_state
            for row, past in enumerate(pasts)
        ]
        torch.testing.assert_close(ours(x, positions + step), torch.cat(expected))
    for row, past in enumerate(pasts):
        expected_cache.keys[row, :, : past.get_seq_length()] = past.layers[0].keys[0]
        expected_cache.values[row, :, : past.get_seq_length()] = past.layers[0].values[0]
    torch.testing.assert_close(ours.cache.state_dict(), expected_cache.state_dict())


@pytest.mark.parametrize("name", ["decode", "speculative"])
def test_no_op_allocates_anything_the_size_of_the_cache(name):
    workload = make(name, dim=256, heads=4, kv_heads=2, context=16384, batch=2, max_batch=3)
    with profile(profile_memory=True) as profiler:
        workload.module(*workload.inputs.args)
    keys_in_use = 2 * 2 * 16384 * 64 * 4
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < keys_in_use / 4


def test_paged_attention_matches_a_loop_over_tokens():
    ours, inputs = paged_attention.build(dim=64, heads=4, kv_heads=2, context=14, batch=3, page=4)
    q, key_pool, value_pool, block_table, lengths = inputs
    assert lengths.tolist() == [14, 12, 10]
    got = ours(*inputs)
    for row, length in enumerate(lengths.tolist()):
        for head in range(4):
            places = [(head // 2, block_table[row, t // 4], t % 4) for t in range(length)]
            scores = torch.stack([q[row, head, 0] @ key_pool[place] / 4 for place in places])
            expected = sum(
                w * value_pool[p] for w, p in zip(scores.softmax(0), places, strict=True)
            )
            torch.testing.assert_close(got[row, head, 0], expected)


def test_speculative_matches_verifying_one_token_at_a_time():
    ours, inputs = speculative.build(**SMALL, context=20, batch=12, drafts=3, vocab=50)
    tokens, positions, draft_log_probs, uniform = inputs
    theirs = their_llama(
        [ours.layer], 50, embed_tokens=ours.embedding, norm=ours.norm, lm_head=ours.head
    )
    before = copy.deepcopy(ours.layer.cache)
    accepted, logits = ours(*inputs)
    for row in range(12):
        past = their_cache(before, row, int(positions[row, 0]))
        steps = [theirs(t.view(1, 1), **{CACHE: past}).logits[0, 0] for t in tokens[row]]
        torch.testing.assert_close(logits[row], torch.stack(steps))
        count = 0
        while count < 3:
            target = steps[count].softmax(0)[tokens[row, count + 1]]
            if uniform[row, count] >= target / math.exp(draft_log_probs[row, count]):
                break
            count += 1
        assert accepted[row] == count
    assert {0, 3} < set(accepted.tolist())


def test_moe_matches_a_loop_over_each_tokens_experts():
    ours, (x,) = moe.build(dim=16, hidden=24, experts=4, top_k=2, batch=2, seq=5)
    gates, ups = ours.gate.weight.chunk(4), ours.up.weight.chunk(4)
    downs = ours.down.weight.chunk(4, dim=1)
    for token, got in zip(x.flatten(0, 1), ours(x).flatten(0, 1), strict=True):
        probs = (ours.router.weight @ token).softmax(0).tolist()
        chosen = sorted(range(4), key=probs.__getitem__)[-2:]
        outputs = [
            probs[e] * downs[e] @ (F.silu(gates[e] @ token) * (ups[e] @ token)) for e in chosen
        ]
        torch.testing.assert_close(got, sum(outputs) / sum(probs[e] for e in chosen))


def test_the_sampler_draws_from_what_transformers_filters_leave():
    ours, (logits, temperature, top_p, gumbel) = sampler.build(vocab=40, batch=20000, top_k=6)
    logits = logits[:1] / 3
    expected = logits
    for warp in (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(6),
        transformers.TopPLogitsWarper(0.8),
    ):
        expected = warp(None, expected)
    expected = expected[0].softmax(0)
    assert 1 < expected.count_nonzero() < 6
    tokens, log_probs = ours(
        logits.expand_as(gumbel), temperature.fill_(0.7), top_p.fill_(0.8), gumbel
    )
    torch.testing.assert_close(log_probs.exp(), expected[tokens])
    torch.testing.assert_close(tokens.bincount(minlength=40) / 20000, expected, atol=0.015, rtol=0)


def test_the_sampler_keeps_equal_logits_together():
    logits, gumbel = torch.tensor([[2.0, 1, 1, 1, 0]]).expand(5, 5), 100 * torch.eye(5)
    tokens, _ = sampler.Sampler(top_k=2)(logits, torch.ones(5), torch.ones(5), gumbel)
    assert tokens.tolist() == [0, 1, 2, 3, 0]


def test_the_whole_llama_matches_transformers():
    ours, (tokens,) = llama_model.build(**SMALL, layers=3, vocab=50, seq=9, batch=2, max_seq=16)
    theirs = their_llama(
        ours.layers, 50, embed_tokens=ours.embedding, norm=ours.norm, lm_head=ours.head
    )
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


@pytest.mark.parametrize("name", TOKENS)
def test_a_serving_block_counts_its_tokens_and_is_one_graph_of_fixed_shapes(name):
    workload = make(name, batch=3)
    assert workload.tokens == TOKENS[name]
    graphs = []
    compiled = torch.compile(
        workload.module, backend=lambda graph, _: graphs.append(graph) or graph
    )
    compiled(*workload.inputs.args)
    (graph,) = graphs
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    assert all(type(n) is int for v in values if isinstance(v, torch.Tensor) for n in v.shape)


def test_the_8b_model_builds_empty_with_llama_3s_number_of_weights():
    workload = ModelLoader(*parse_specs("llama-model-8b", {}), 0).make(from_snapshot_of=10**10)
    assert sum(p.numel() for p in workload.module.parameters() if p.is_meta) == 8_030_261_248
    assert workload.tokens == 512 and make("mlp").tokens is None


@pytest.mark.parametrize(
    "name, params, message",
    [
        ("decode", {"batch": 4, "max_batch": 2}, "batch=4 does not fit in max_batch=2"),
        ("speculative", {"context": 4}, "above drafts=4"),
        ("moe", {"top_k": 9}, "more than experts=8"),
        ("sampler", {"vocab": 10}, "more than vocab=10"),
    ],
)
def test_sizes_that_do_not_go_together_are_refused(name, params, message):
    with pytest.raises(crosspath.CrosspathError, match=message):
        make(name, **params)
