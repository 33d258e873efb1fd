"""`generate`: the same text on every path, judged by each step's logits."""

import runpy

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import crosspath
from crosspath.commands.generate.worker.reference import LOGITS, _keep_the_scale
from crosspath.models.hf_encoder_decoder import EncoderDecoderStep
from crosspath.models.hf_generation import TransformersStep
from crosspath.models.workload.prompts import continuing, left_padded
from crosspath.verify.judge import Expected, Tolerance, judge

WORDS = [f"w{number}" for number in range(96)]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 6,
    "initializer_range": 0.3,
}
CONFIGS = {
    "qwen": lambda: hf.Qwen2Config(use_sliding_window=True, max_window_layers=1, **SIZES),
    "gemma": lambda: hf.Gemma2Config(tie_word_embeddings=False, **SIZES),
    "mistral": lambda: hf.MistralConfig(**SIZES),
    # Its window is only in its mask.
    "phimoe": lambda: hf.PhimoeConfig(num_local_experts=2, **SIZES),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=96, n_embd=16, n_head=2, n_layer=1, n_positions=32, initializer_range=0.3
    ),
}
PROMPTS = [[5, 6, 7, 8, 9], [10], [11, 12, 13]]


def tiny(name, **changes):
    torch.manual_seed(0)
    (config := CONFIGS[name]()).update(changes)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config = hf.GenerationConfig(pad_token_id=0)
    return model


def librarys_text(model, prompts, count):
    texts = (
        model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        for prompt in prompts
    )
    return [text[0, -count:].tolist() for text in texts]


def save(model, folder, with_tokenizer=True):
    model.save_pretrained(folder)
    if with_tokenizer:
        words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize("name", CONFIGS)
def test_a_padded_batch_gets_the_librarys_text_past_the_window(name):
    model, prompt = tiny(name), left_padded(PROMPTS)
    expected = librarys_text(model, PROMPTS, 16)
    assert len(set(expected[0])) > 1
    step = TransformersStep(name, model, 3, 32).eval()
    with torch.no_grad():
        logits = [step(prompt), *(step(*continuing(prompt).args) for _ in range(15))]
    assert torch.stack(logits, 1).argmax(-1).tolist() == expected


def test_each_path_writes_the_librarys_text_and_compiles_its_step_once(project):
    model = tiny("mistral", num_hidden_layers=1)
    prompts = [f"--prompt={' '.join(WORDS[n] for n in prompt)}" for prompt in PROMPTS]
    paths = "eager,inductor,onnx,xla,transformers"
    flags = ("--new-tokens", 10, "--paths", paths, "--device", "cpu", "--out", "kept")
    rows = project.rows("generate", save(model, "./m"), *prompts, *flags)
    expected = librarys_text(model, PROMPTS, 10)
    for path, row in rows.items():
        assert (row["status"], row["tokens"]) == ("ok", expected), (path, row["reason"])
        assert row["text"] == " ".join(WORDS[n] for n in expected[0])
        assert row["first_token_ms"] > 0 and row["token_p99_ms"] >= row["token_ms"] > 0
        assert row["tokens_per_s"] == pytest.approx(30_000 / row["latency_ms"]["median"])
    assert [row["decode_compiles"] for row in rows.values()] == [0, 1, 1, 1, None]
    run = crosspath.load("kept")
    copying = {row.path for row in run.results if row.notice("cache-copied")}
    assert not copying & {"eager", "inductor"}
    assert run.results[-1].notice("cache-grows") and run.results[-1].prompts
    for format in ("table", "markdown", "csv", "html"):
        assert rows["xla"]["text"] in crosspath.report(run, format=format)


def encoder_decoder(name):
    torch.manual_seed(0)
    tokens = {"vocab_size": 96, "decoder_start_token_id": 1, "pad_token_id": 0, "d_model": 16}
    if name == "t5":
        config = hf.T5Config(d_kv=4, d_ff=16, num_layers=2, num_heads=2, **tokens)
    else:
        heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.5}
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 6}
        config = hf.WhisperConfig(num_mel_bins=4, **heads, **sizes, **tokens)
    auto = hf.AutoModelForSeq2SeqLM if name == "t5" else hf.AutoModelForSpeechSeq2Seq
    model = auto.from_config(config).eval()
    model.generation_config = hf.GenerationConfig(pad_token_id=0, decoder_start_token_id=1)
    return model


def test_an_encoder_decoder_writes_the_librarys_text_on_a_graph(project):
    prompts = [f"--prompt={' '.join(WORDS[n] for n in prompt)}" for prompt in PROMPTS]
    flags = ("--new-tokens", 6, "--paths", "onnx,transformers", "--device", "cpu")
    model = encoder_decoder("t5")
    rows = project.rows("generate", save(model, "./m"), *prompts, *flags)
    expected = librarys_text(model, PROMPTS, 6)
    assert all((row["status"], row["tokens"]) == ("ok", expected) for row in rows.values()), rows


def test_whispers_step_gives_the_logits_of_its_own_pass():
    model, sound = encoder_decoder("whisper"), {"input_features": torch.randn(2, 4, 12)}
    tokens = torch.randint(96, (2, 7))
    with torch.no_grad():
        own = model(**sound, decoder_input_ids=tokens).logits[:, 2:]
        step = EncoderDecoderStep("whisper", model, sound, 16).eval()
        memory, parts = step.memory(), tokens.split([3, 1, 1, 1, 1], 1)
        logits = torch.stack([step(part, *memory) for part in parts], 1)
    torch.testing.assert_close(logits, own, rtol=1e-4, atol=1e-4)


def test_an_exported_decoder_writes_from_its_folder(project):
    model = tiny("gpt2", n_positions=80)
    name, flags = f"decode:{save(model, './m')}", ("--set", "seq=4", "--device", "cpu")
    assert project.rows("export", name, "--paths", "onnx", "--to", "ship", *flags)["onnx"]["passed"]
    expected = [" ".join(WORDS[n] for n in text) for text in librarys_text(model, PROMPTS, 9)]
    writer = runpy.run_path("ship/generate.py")["Writer"]()
    assert writer.write([" ".join(WORDS[n] for n in each) for each in PROMPTS], 9) == expected
    with pytest.raises(ValueError, match="do not fit"):
        writer.write(["w1"], 99)


PLANTED = """
    from crosspath.paths.eager import Eager

    def prepare(workload, target):
        step = workload.module
        {change}
        return Eager(workload, target, step)
"""
SKIPS_A_PLACE = (
    "step.register_forward_pre_hook(lambda *_: (step.length.add_(step.length == 7), None)[1])"
)
FAVOURS_ODD = "step.model.lm_head.weight.data[1::2] *= 1 + 2e-6"
COPIES = (
    "step.model.model.layers[0].self_attn.kv_cache.register_forward_hook("
    "lambda _, given, cache: [each.clone() for each in cache])"
)


def test_an_off_by_one_is_wrong_at_its_step_and_a_near_tie_is_not(project):
    model = tiny("mistral")
    model.lm_head.weight.data[1::2] = model.lm_head.weight.data[::2]
    changes = {"skips": SKIPS_A_PLACE, "tied": FAVOURS_ODD, "copies": COPIES}
    env = project.plant_paths(**{name: PLANTED.format(change=c) for name, c in changes.items()})
    flags = ("--set", "seq=4", "--new-tokens", 8, "--paths", ",".join(changes), "--device", "cpu")
    rows = project.rows("generate", save(model, "./m"), *flags, "--out", "kept", env=env)
    assert rows["skips"]["status"] == "wrong" and rows["skips"]["reason"].startswith("at token 5,")
    assert rows["tied"]["status"] == "ok" and rows["tied"]["departure"]["near_tie"]
    run = crosspath.load("kept")
    assert "by a near-tie" in str(run)
    assert [bool(row.notice("cache-copied")) for row in run.results] == [False, False, True]


def test_logits_that_cancel_are_judged_against_the_rest_of_the_text():
    logits = [torch.full([1, 8], size) for size in (60.0, 70.0, 3.0)]
    steps = [Expected({LOGITS: each}, {LOGITS: each}) for each in logits]
    _keep_the_scale(steps, logits)
    verdicts = [
        judge({LOGITS: logits[2] + off}, steps[2], Tolerance("float32"), 3)[0].status
        for off in (6e-5, 6e-3)
    ]
    assert verdicts == ["ok", "wrong"]


SMALL = ("--set", "layers=1", "--set", "dim=32", "--set", "hidden=32", "--set", "vocab=64")


def test_a_new_length_of_prompt_stalls_a_compiler_and_is_plotted(project):
    flags = ("--sweep", "seq=4,9", "--new-tokens", 4, "--paths", "eager,xla", "--device", "cpu")
    rows = project.rows("generate", "llama-model", *SMALL, *flags, "--out", "kept")
    (eager,), (xla,) = (row["lengths"] for row in rows.values())
    assert (xla["prompt_tokens"], xla["status"]) == (9, "ok")
    assert xla["stall_s"] > eager["stall_s"] == 0
    assert "<svg" in crosspath.report(crosspath.load("kept"), format="html")


def test_a_path_takes_the_changes_of_tune(project):
    paths = ("--paths", "eager+joined,eager,inductor+joined+filled", "--device", "cpu")
    flags = ("--set=seq=4", "--new-tokens", 4, "--out", "kept")
    rows = project.rows("generate", "llama-model", *SMALL, *flags, *paths)
    joined, eager, compiled = rows.values()
    assert list(rows) == paths[1].split(",") and compiled["changes"] == ["joined", "filled"]
    for row in (joined, compiled):
        assert (row["status"], row["tokens"], row["took_effect"]) == ("ok", eager["tokens"], True)
    assert [row.is_eager for row in crosspath.load("kept").results] == [False, True, False]
    matmuls = [sum("mm" in k["ops"] for k in row["kernels"]) for row in (joined, eager)]
    assert matmuls == [5, 8]
    assert any("attend_to_filled" in kernel["name"] for kernel in compiled["kernels"])


def test_layers_that_cannot_be_joined_are_not_timed_under_that_name(project):
    flags = (
        "--set",
        "seq=4",
        "--new-tokens",
        4,
        "--paths",
        "eager,eager+joined",
        "--device",
        "cpu",
    )
    row = project.rows("generate", save(tiny("gpt2"), "./m"), *flags)["eager+joined"]
    assert row["status"] == "unsupported" and "none can be joined" in row["reason"]


def test_the_decode_variant_has_each_change_that_applies_and_only_generates(project):
    flags = ("--set", "seq=4", "--paths", "inductor:decode", "--device", "cpu")
    (row,) = project.rows("generate", save(tiny("gpt2"), "./m"), "--new-tokens", 4, *flags).values()
    assert (row["path"], row["status"], row["took_effect"]) == ("inductor:decode", "ok", True)
    assert any("attend_to_filled" in kernel["name"] for kernel in row["kernels"])
    assert project.cli("run", "mlp", *flags).returncode == 2


@pytest.mark.parametrize(
    "path, cause",
    [
        ("inductor+joind", "Did you mean 'joined'"),
        ("inductor+captured", "no change 'captured' for inductor on cpu"),
        ("onnx+basic+extended", "both basic and extended"),
        ("inductor+int8", "no change 'int8'"),
    ],
)
def test_a_change_that_does_not_apply_is_refused(path, cause):
    with pytest.raises(crosspath.CrosspathError, match=cause):
        crosspath.generate("llama-model", paths=path, device="cpu")


def test_the_decode_step_is_a_model_for_other_commands(project):
    flags = ("--set", "seq=4", "--paths", "eager", "--device", "cpu")
    (row,) = project.rows("kernels", f"decode:{save(tiny('qwen'), './m')}", *flags).values()
    assert row["status"] == "ok"
    assert sum("index_put" in " ".join(kernel["ops"]) for kernel in row["kernels"]) == 5


def test_what_cannot_be_decoded_is_refused_before_any_compile(project):
    gpt2 = save(tiny("gpt2"), "./gpt2")
    hf.MambaConfig(architectures=["MambaForCausalLM"]).save_pretrained("mamba")
    refusals = {
        "no sweep of seq": {
            "models": save(encoder_decoder("t5"), "./t5"),
            "sweep": {"seq": [3, 4]},
        },
        "state of their own": {"models": "hf:./mamba"},
        "no tokenizer": {"models": save(tiny("gpt2"), "./bare", with_tokenizer=False)},
        "32 positions": {"models": gpt2, "prompt": "w1 w2", "new_tokens": 31},
        "prompt is empty": {"models": gpt2, "prompt": " "},
        "llama-model": {"models": "mlp"},
    }
    for cause, arguments in refusals.items():
        with pytest.raises(crosspath.CrosspathError, match=cause):
            crosspath.generate(**arguments, paths="eager", device="cpu", progress=False)


@pytest.mark.gpu
def test_cuda_graphs_and_xla_decode_in_place_on_a_gpu(project):
    flags = ("--set", "seq=5", "--new-tokens", 12, "--device", "cuda")
    paths = ("--paths", "inductor:cudagraphs,inductor:decode,xla")
    rows = project.rows("generate", save(tiny("mistral"), "./m"), *flags, *paths)
    for row in rows.values():
        assert (row["status"], row["departure"], row["decode_compiles"]) == ("ok", None, 1), row
        assert row["took_effect"] is not False
    assert "did not take effect" not in str(rows["inductor:decode"])
