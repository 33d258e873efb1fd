"""`hf:` models, from tiny configs in a local folder."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import crosspath
from crosspath import CrosspathError
from crosspath.engine.model_specs import parse_specs, with_loading_options
from crosspath.engine.path_registry import known_paths
from crosspath.models.workload.loader import ModelLoader
from crosspath.records.case import Case, Decoding
from crosspath.reports.notices import sentence
from crosspath.runtime.requests import Build
from crosspath.worker.builder import build
from crosspath.worker.context import WorkerContext

ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
TEXT = ENCODER | {"vocab_size": 50, "max_position_embeddings": 32}
VISION = ENCODER | {"image_size": 16, "patch_size": 8}
TOKEN_IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)
TINY = {
    "BertForMaskedLM": TEXT,
    "Qwen2ForCausalLM": TEXT | {"num_key_value_heads": 1},
    "T5ForConditionalGeneration": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_heads": 2,
        "num_layers": 2,
        "vocab_size": 50,
    },
    "ViTForImageClassification": VISION,
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [2, 3]},
    "WhisperForConditionalGeneration": {
        "d_model": 24,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "max_target_positions": 12,
        "vocab_size": 50,
        **TOKEN_IDS,
    },
    "Wav2Vec2ForCTC": ENCODER | {"conv_dim": [4, 4], "conv_stride": [5, 2], "conv_kernel": [10, 3]},
    "CLIPModel": {"text_config": TEXT | TOKEN_IDS, "vision_config": VISION},
}
REMOTE_CODE = """
import pathlib, transformers
pathlib.Path("it-ran").touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(config.vocab_size, 4)
        self.post_init()
    def forward(self, input_ids):
        return self.table(input_ids).sin()
"""

pytestmark = pytest.mark.usefixtures("project")


def save(architecture, weights=False, **changes):
    model_class = getattr(hf, architecture)
    config = model_class.config_class(**TINY[architecture] | changes, architectures=[architecture])
    saved = model_class(config).eval() if weights else config
    saved.save_pretrained("tiny")
    return saved


def loader(params=None, **options):
    return ModelLoader(
        *with_loading_options(parse_specs("hf:./tiny", params or {}), **options), seed=0
    )


def call(workload):
    with torch.no_grad():
        return workload.module(**workload.inputs.kwargs)


@pytest.mark.parametrize(
    "architecture, seq, shapes, tokens, stacks",
    [
        ("BertForMaskedLM", 5, {"input_ids": (3, 5), "attention_mask": (3, 5)}, 15, 1),
        ("Qwen2ForCausalLM", None, {"input_ids": (3, 32)}, 96, 1),
        ("T5ForConditionalGeneration", 5, {"decoder_input_ids": (3, 5)}, 30, 2),
        ("ViTForImageClassification", None, {"pixel_values": (3, 3, 16, 16)}, None, 1),
        ("ResNetForImageClassification", None, {"pixel_values": (3, 3, 224, 224)}, None, 2),
        ("WhisperForConditionalGeneration", 5, {"input_features": (3, 8, 20)}, None, 2),
        ("Wav2Vec2ForCTC", 5, {"input_values": (3, 60)}, None, 1),
        ("CLIPModel", 5, {"input_ids": (3, 5), "pixel_values": (3, 3, 16, 16)}, None, 2),
    ],
)
def test_each_kind_of_model_runs_on_its_inputs_with_every_stack_resized(
    architecture, seq, shapes, tokens, stacks
):
    save(architecture)
    params = {"batch": 3, "layers": 7} | ({"seq": seq} if seq else {})
    workload = loader(params, random_weights=True).make()
    assert type(workload.module).__name__ == architecture and workload.tokens == tokens
    assert {name: workload.inputs.kwargs[name].shape for name in shapes} == shapes
    assert len(call(workload)[0]) == 3
    lists = [m for m in workload.module.modules() if isinstance(m, torch.nn.ModuleList)]
    lists += [m for m in workload.module.modules() if isinstance(m, torch.nn.Sequential)]
    assert sum(len(stack) == 7 for stack in lists) == stacks


def test_a_model_gets_the_inputs_that_its_processor_gives():
    save("Wav2Vec2ForCTC")
    for gives_mask in (False, True):
        (
            extractor := hf.Wav2Vec2FeatureExtractor(return_attention_mask=gives_mask)
        ).save_pretrained("tiny")
        made = loader({"seq": 5}, random_weights=True).make().inputs.kwargs
        given = extractor([[0.5] * 60], sampling_rate=16000, padding=True, return_tensors="pt")
        assert [(k, x.dtype, x.shape) for k, x in made.items()] == [
            (k, x.dtype, x.shape) for k, x in given.items()
        ]


def test_a_text_ends_at_any_of_the_checkpoints_end_tokens_and_dropped_settings_are_named():
    save("Qwen2ForCausalLM", weights=True)
    hf.GenerationConfig(eos_token_id=[7, 9], repetition_penalty=1.2).save_pretrained("tiny")
    decoder = ModelLoader(*parse_specs("decode:hf:./tiny", {"seq": 2}), seed=0)
    decoder.spec = replace(decoder.spec, decoding=Decoding(new_tokens=4))
    decoder.make()
    decoder.prompts.tokenizer = hf.BertTokenizer(
        vocab={word: n for n, word in enumerate("abcdefghij")}
    )
    assert decoder.prompts.text_of([1, 2, 9, 3, 7]) == "b c"
    assert "repetition_penalty" in sentence(decoder.notices[-1])


def test_fewer_layers_keep_the_checkpoints_first_ones_and_more_are_refused():
    saved = save("T5ForConditionalGeneration", weights=True).state_dict()
    cut = loader({"layers": 1})
    kept = cut.make().module.state_dict()
    assert len(kept) < len(saved) and cut.notices == []
    torch.testing.assert_close(kept, {name: saved[name] for name in kept})
    with pytest.raises(CrosspathError, match=r"(?s)stack of 2.*--random-weights"):
        loader({"layers": 3}).make()


def test_weights_that_the_checkpoint_lacks_are_named():
    config = save("BertForMaskedLM")
    hf.BertModel(config).save_pretrained("tiny")
    save("BertForMaskedLM")
    headless = loader()
    headless.make()
    assert "the checkpoint lacks are random: cls.predictions" in sentence(headless.notices[0])


def test_a_model_too_large_for_memory_is_refused_but_builds_on_the_meta_device():
    save("Qwen2ForCausalLM", vocab_size=10**12)
    with pytest.raises(CrosspathError, match=r"(?s)takes 128000 GB.*--set layers"):
        loader(random_weights=True).make()
    workload = loader().make(from_snapshot_of=10**12)
    assert all(t.is_meta for t in [*workload.module.parameters(), *workload.inputs.tensors()])
    with torch.device("meta"):
        assert loader().make().module.lm_head.weight.is_meta


def test_a_key_that_a_model_cannot_take_is_refused_unless_another_model_may():
    save("ViTForImageClassification", weights=True)
    with pytest.raises(CrosspathError, match=r"(?s)no seq to set.*The keys are: batch, layers"):
        loader({"seq": 8}).make()
    among_others = ModelLoader(parse_specs(["hf:tiny", "mlp"], {"seq": 8, "batch": 2})[0], 0)
    among_others.make()
    assert among_others.params == {"batch": 2}


@pytest.mark.parametrize(
    "name, params, message",
    [
        ("hf:./absent", {}, "there is no folder ./absent"),
        ("hf:.", {}, "has no config.json"),
        ("hf:tiny", {"seq": 33}, "more than the 32 positions"),
        ("hf:tiny", {}, "Pass --random-weights"),
    ],
)
def test_what_cannot_be_loaded_is_refused(name, params, message):
    save("BertForMaskedLM")
    with pytest.raises(CrosspathError, match=message):
        ModelLoader(*parse_specs(name, params), 0).make()


@pytest.mark.parametrize("option", ["random_weights", "remote_code"])
def test_a_hugging_face_flag_needs_a_hugging_face_model(option):
    with pytest.raises(CrosspathError, match="is for hf:"):
        with_loading_options(parse_specs("mlp", {}), **{option: True})


@pytest.mark.parametrize("model_type", ["own", "bert"])
def test_remote_code_is_refused_by_naming_its_flag(project, model_type):
    write_remote_model(project, model_type)
    with pytest.raises(CrosspathError, match="--trust-remote-code"):
        loader(random_weights=True).make()
    assert not Path("it-ran").exists()


def test_trusted_code_runs_in_the_workers_and_each_row_says_its_weights_are_random(
    project, monkeypatch
):
    write_remote_model(project, "own")
    monkeypatch.setenv("HF_MODULES_CACHE", str(project.root / "modules"))
    run = crosspath.run(
        "hf:./tiny", random_weights=True, trust_remote_code=True, paths="eager", device="cpu"
    )
    assert run.passed and Path("it-ran").exists()
    assert "weights are random" in str(run)


def write_remote_model(project, model_type):
    project.write("tiny/own.py", REMOTE_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    config = {"model_type": model_type, "architectures": ["OwnModel"], "vocab_size": 9}
    project.write("tiny/config.json", json.dumps(config | {"auto_map": auto_map}), prelude="")


def test_given_inputs_replace_all_the_random_ones():
    saved = save("T5ForConditionalGeneration", weights=True)
    given = {"input_ids": torch.tensor([[4, 5, 6]]), "decoder_input_ids": torch.tensor([[0, 7]])}
    save_file(given, "x.safetensors")
    workload = loader(inputs_file="x.safetensors").make()
    assert workload.tokens == 5 and workload.inputs.kwargs.keys() == {*given, "use_cache"}
    torch.testing.assert_close(call(workload).logits, saved(**given).logits)


@pytest.mark.parametrize(
    "name, params, message",
    [
        ("input_id", {}, "Did you mean 'input_ids'"),
        ("input_ids", {}, "Add decoder_input_ids"),
        ("input_ids", {"batch": 2}, "--inputs decides the shapes"),
    ],
)
def test_given_inputs_that_do_not_suit_the_model_are_refused(name, params, message):
    save("T5ForConditionalGeneration")
    save_file({name: torch.tensor([[4, 5]])}, "x.safetensors")
    with pytest.raises(CrosspathError, match=message):
        loader(params, inputs_file="x.safetensors").make()


def test_a_vision_model_is_swept_over_its_batch_and_never_over_its_layers():
    save("ViTForImageClassification", weights=True)
    (spec,) = parse_specs("hf:tiny", {})
    context = WorkerContext(Case(spec, known_paths()["eager"]), print)
    model = build(context, Build(sweep=[]))
    assert model.dynamic_axes == {"pixel_values": [0]} and model.step_labels[0] == "batch=2"
    with pytest.raises(CrosspathError, match="has other weights at layers=2"):
        build(context, Build(sweep=[{"layers": 1}, {"layers": 2}]))
