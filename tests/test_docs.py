"""The examples in the docs run."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from crosspath.cli import app
from crosspath.commands import COMMANDS
from crosspath.engine.options import OPTIONS, read_options

DOCS = Path(__file__).parent.parent / "docs"
RUNS = Path(__file__).parent / "data" / "runs"
AS_WRITTEN = os.environ.get("CROSSPATH_TEST_DOCS") == "as-written"


def first_example(page, language="python", containing=""):
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def test_the_example_path_runs_the_example_model(project):
    project.write("net.py", first_example("models.md"))
    env = project.plant_paths(aot=first_example("extending.md"))
    arguments = ("--paths", "aot", "--set", "batch=2", "--device", "cpu")
    (row,) = project.rows("run", "net.py", *arguments, env=env).values()
    assert (row["status"], row["params"]) == ("ok", {"batch": 2})
    assert row["missing"]["kernel_count"] == "this path does not count its kernels"


def commands(page, language="sh"):
    """The arguments of each crosspath command in a page's shell blocks."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    found = re.findall(r"(?:^|/|^\$ )crosspath ([a-z][^&>#\n]*)", "\n".join(blocks), re.MULTILINE)
    return [shlex.split(command) for command in found]


def with_models_to_gate(project):
    project.write("pyproject.toml", first_example("gate.md", "toml"), prelude="")
    project.write("nets/encoder.py", "def build(): return nn.Linear(4, 4).eval(), torch.ones(4)")
    project.write("nets/decoder.py", "def build_small(): return nn.GELU().eval(), torch.ones(4)")


def with_checkpoints(project):
    """A folder named as a model's ID is taken for it, so nothing is downloaded."""
    import numpy
    import transformers as hf

    sizes = {"vocab_size": 32, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    t5 = hf.T5Config(d_ff=16, d_kv=8, num_decoder_layers=1, **sizes)
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=16, **sizes))
    hf.T5ForConditionalGeneration(t5).save_pretrained("google-t5/t5-small")
    llama.config.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    llama.save_pretrained("my-checkpoint")
    ids = numpy.ones((1, 4), int)
    exec(first_example("models.md", containing="savez"), {"numpy": numpy, "ids": ids, "mask": ids})


def with_a_chat_model(project):
    import transformers as hf
    from tokenizers import Tokenizer, models

    folder, words = "HuggingFaceTB/SmolLM2-135M-Instruct", {f"w{n}": n for n in range(8)}
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = hf.LlamaConfig(vocab_size=8, intermediate_size=16, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "w0")),
        chat_template="{{ messages[0].content }}",
    ).save_pretrained(folder)


def with_stored_runs(project):
    runs = {"h200": "h200-fusion", "laptop": "cpu-quiet"}
    for folder, name in (runs | {"before": "cpu-quiet", "after": "cpu-added-op"}).items():
        project.write(f"{folder}/run.json", (RUNS / f"{name}.json").read_text(), prelude="")


# What each page takes the reader to have.
GIVEN = {
    "tutorial.md": lambda project: project.write("net.py", first_example("tutorial.md")),
    "gate.md": with_models_to_gate,
    "watch.md": lambda project: project.write("train.py", first_example("watch.md"), prelude=""),
    "generate.md": with_a_chat_model,
    "models.md": with_checkpoints,
    "report.md": with_stored_runs,
}
PAGES = [
    name for name in ("../README.md", *sorted(p.name for p in DOCS.glob("*.md"))) if commands(name)
]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_run_in_order(project, page):
    GIVEN.get(page, lambda _: None)(project)
    for arguments in commands(page):
        # Other tests cover the compilers. Here they would take ten minutes.
        if arguments[0] in ("run", "survey", "fusion", "generate"):
            is_whole = AS_WRITTEN or page == "tutorial.md"
            arguments += [] if is_whole else ["--paths", "eager", "--strict"]
        if arguments[:2] == ["generate", "llama-model"] and not AS_WRITTEN:
            arguments += ["--set", "layers=1", "--set", "dim=64", "--set", "vocab=64"]
        if (
            {"llama", "llama-8b"} & {*arguments[1:2]}
            and arguments[0] != "report"
            and not AS_WRITTEN
        ):
            arguments += ["--set", "dim=256"]
        done = project.cli(*arguments, env={"CUDA_VISIBLE_DEVICES": ""})
        assert done.returncode == 0 and done.stdout, (arguments, done.stderr)
        assert not re.search(r"\b(wrong|imprecise|crashed|timeout)\b  ", done.stdout), done.stdout


@pytest.mark.parametrize("page", sorted(page.name for page in DOCS.glob("*.md")))
def test_commands_that_need_more_than_this_machine_has_take_the_flags_shown(page, monkeypatch):
    answered = []
    monkeypatch.setattr(app, "answer", lambda command, given, _: answered.append((command, given)))
    for arguments in commands(page, "console"):
        if arguments[0] in COMMANDS:
            app.make_app()(arguments, standalone_mode=False)
            read_options({key: value for key, value in answered.pop()[1].items() if key in OPTIONS})


def test_the_commands_are_found():
    assert len(PAGES) >= 6 and commands("../README.md")[0] == ["run", "llama"]
    assert commands("trials.md", "console")[0][0] == "reduce" and commands("tune.md", "console")


def test_the_example_command_takes_three_files(project, package_copy):
    files = re.findall(
        r"```python\n# core/(\S+)\n(.*?)```", (DOCS / "extending.md").read_text(), re.S
    )
    assert len(files) == 3
    for name, source in files:
        (package_copy / name).write_text(source)
    env = {"PYTHONPATH": str(package_copy.parent)}
    flags = ("--sleep", "0.1", "--paths", "eager", "--device", "cpu", "--out", "kept")
    done = project.spawn("warmup", "rmsnorm", *flags, "--format", "json", env=env)
    (row,) = json.loads(done.stdout)["results"]
    assert row["status"] == "ok" and row["after_sleep_ms"] > 0
    for format in ("table", "markdown", "csv", "html"):
        page = project.spawn("report", "kept", "--format", format, env=env).stdout
        assert re.search("after.sleep", page), format
