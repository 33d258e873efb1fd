"""No token, key or prompt reaches a file or a page. All the values here are made up."""

import json
import pickle
import runpy
import shlex
import sys

import numpy
import pytest

import crosspath
from crosspath.base import secrets
from crosspath.capture.breaks.recompiles import plain_guard
from crosspath.engine.options import read_options
from crosspath.storage.baseline import read_baseline

FORMATS = ("table", "markdown", "csv", "json", "html")


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def holding(text, folder, leaving_out=".py"):
    files = (f for f in folder.rglob("*") if f.is_file() and not f.name.endswith(leaving_out))
    return [file.name for file in files if text.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "line",
    [
        "train --wandb-key HUSH --lr 0.1",
        "train --password=HUSH,x",
        "env HF_TOKEN=HUSH train",
        "train +logger.api_key=HUSH",
        "train https://me:HUSH@example.invalid/data",
        "train --data 'https://example.invalid/a?v=2&X-Amz-Signature=HUSH'",
        "train -H 'Authorization: Bearer HUSH12345'",
        """train --config '{"secret": "HUSH", "n": 3}'""",
        """sh -c 'train -v --token "HUSH now" && upload'""",
        "train -k HUSH0123456789abcdef0123",
        f"train hf_HUSH{'a' * 30}",
    ],
)
def test_a_secret_in_a_command_becomes_a_digest_that_tells_it_from_another(line):
    hidden = secrets.redact_command_line(line)
    assert "HUSH" not in hidden and "train" in hidden
    assert secrets.redact_command_line(hidden) == secrets.redact(hidden) == hidden
    assert secrets.redact_command_line(line.replace("HUSH", "HUSK")) != hidden


def test_what_only_looks_like_a_secret_is_left(monkeypatch):
    line = "train.py --eos-token '</s>' --max-token 512 --use-auth-token true --tokenizer gpt2"
    assert secrets.redact_command_line(line) == line
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    read_options({"params": {"sort_key": "input_ids"}})
    text = "postgres has no input_ids; see https://example.invalid/new?template=bug.yml"
    assert secrets.redact(text) == text


@pytest.mark.parametrize(
    "guard, shown",
    [
        ("0/1: tag == 'a # b\\'s'  # f.py:3", "tag == '…'"),
        ("kwargs['texts'] == ('one', \"it's\")", "kwargs['texts'] == ('…', '…')"),
        ("KeyError on seen['my prompt']", "KeyError on seen['…']"),
        ("x.size()[0] == kwargs['mask'].size()[0]", None),
        ("tensor 'self._modules['proj']._parameters['bias']' size mismatch at index 0", None),
    ],
)
def test_a_guard_keeps_its_names_and_loses_its_text(guard, shown):
    assert plain_guard(guard) == (shown or guard)


def test_an_older_baseline_still_matches_and_an_update_cleans_it(project):
    command = [sys.executable, "-c", "pass", "--api-key", "HUSH one"]
    entry = {"mode": "program", "nothing_compiled": True, "compiles": 0}
    older = {
        "format": 1,
        "models": {"net.py (train, n=2 token=HUSH-2, mode=x)": {"mode": "train"}},
        "programs": {shlex.join(["python", *command[1:]]): entry},
    }
    file = project.write("crosspath-baseline.json", json.dumps(older), prelude="")
    token = secrets.redact_settings({"token": "HUSH-2"})["token"]
    assert list(read_baseline(file).models) == [f"net.py (train, n=2 token={token}, mode=x)"]
    assert crosspath.watch(command, check=True).passed
    other = crosspath.watch([*command[:-1], "HUSH two"], check=True, out="run")
    assert not other.passed
    assert not any("HUSH" in crosspath.report(other, format=format) for format in FORMATS)
    crosspath.watch(command, update=True)
    assert not holding("HUSH", project.root) and len(read_baseline(file).programs) == 1


SERVES = """
import argparse, os, numpy
parser = argparse.ArgumentParser()
parser.add_argument("--service-key")
options = parser.parse_args()
options.scale = 2.0
TOKEN, RECORDS, OFFSETS = os.environ["CROSSPATH_TEST_TOKEN"], numpy.zeros(10**6), numpy.ones(10**4)

def shifted(net, x):
    return net.shift(x)

class Net(nn.Module):
    def __init__(self, token=TOKEN):
        super().__init__()
        self.proj, self.options = nn.Linear(4, len(RECORDS) // 10**6), options

    def shift(self, x):
        return x + len(OFFSETS)

    @torch.no_grad()
    def evaluate(self):
        return RECORDS

    def forward(self, x, prompt, task):
        y = shifted(self, self.proj(x)) * self.options.scale
        return y + len(prompt) if task == "count the letters" else y

net = torch.compile(Net().eval(), backend="eager")
for number in (1, 22):
    print(net(torch.ones(4), f"my HUSH prompt {number}", "count the letters").item())
"""


def test_a_watched_program_leaves_what_its_calls_need_and_no_secret(project):
    from crosspath.engine.model_specs import parse_specs
    from crosspath.models.workload.loader import ModelLoader

    project.write("serve.py", SERVES)
    flags = ("--update", "--capture", "cap", "--out", "run")
    command = (sys.executable, "serve.py", "--service-key", "HUSH-key-1")
    done = project.cli(
        "watch", *flags, "--", *command, env={"CROSSPATH_TEST_TOKEN": "HUSH-token-2"}
    )
    assert done.returncode == 0 and "prompt is a Python string, and it changed" in done.stderr
    assert "HUSH" not in done.stderr and not holding("HUSH", project.root)
    (saved,) = crosspath.load("run").results[0].captured
    on_disk = sum(file.stat().st_size for file in (project.root / "cap/Net").iterdir())
    assert 80_000 < saved.disk_bytes == on_disk < 200_000
    assert f"{on_disk / 1000:.0f} kB" in done.stderr and "filler" in done.stderr
    loader = ModelLoader(parse_specs("cap", {})[0], 0)
    module = loader.make().module
    results = [module(*call.args).item() for call in loader.listed_calls()]
    assert results == [float(line) for line in done.stdout.split()]


FETCHES = """
import os
TOKEN = os.environ["CROSSPATH_TEST_TOKEN"]

class Net(nn.Linear):
    def __init__(self, token):
        super().__init__(2, 2)
        self.token, self.other = token, TOKEN

def build(token, url):
    if "bad" in url:
        raise OSError(f"{'x' * 280} {TOKEN} was refused by {url}, as was {token}")
    return Net(token).eval(), (torch.ones(2),)
"""


def test_settings_reach_no_run_and_still_tell_runs_apart(project, monkeypatch):
    project.write("net.py", FETCHES)
    monkeypatch.setenv("CROSSPATH_TEST_TOKEN", "HUSH-token-2-that-is-long-enough-to-be-cut")
    params = {"token": "HUSH-1", "url": "https://HUSH@example.invalid/weights"}
    options = {"paths": "eager", "device": "cpu", "out": "run", "resume": True, "progress": False}
    first = crosspath.run("net.py", params=params, **options)
    assert not any("HUSH" in crosspath.report(first, format=format) for format in FORMATS)
    again = crosspath.run("net.py", params=params, **options)
    assert again.results[0].samples_ms == first.results[0].samples_ms
    with pytest.raises(crosspath.CrosspathError, match="another value of params"):
        crosspath.run("net.py", params=params | {"token": "HUSH-2"}, **options)
    flags = ("--set", "token=HUSH-token-3", "--set", "url=https://HUSH@bad.invalid", "--traceback")
    done = project.cli("run", "net.py", "--paths", "eager", "--device", "cpu", *flags)
    assert "OSError" in done.stderr and "HUSH" not in done.stderr + done.stdout
    assert not holding("HUSH", project.root, (".py", ".pyc"))


def test_a_kept_pickle_holds_no_secret_that_the_module_holds(tmp_path, monkeypatch):
    from crosspath.models.workload.pickling import KeptPickler

    monkeypatch.setenv("CROSSPATH_TEST_TOKEN", "HUSH-tokén-2")
    held = {"header": "token HUSH-tokén-2", "url": "s3://me:HUSH@bucket/x", "name": "kept"}
    with (tmp_path / "held").open("wb") as file:
        KeptPickler(file).dump(held)
    loaded = pickle.loads((tmp_path / "held").read_bytes())
    assert loaded == {"header": f"token {'*' * 13}", "url": "s3://*******@bucket/x", "name": "kept"}


def test_an_export_holds_no_secret_and_knows_its_text_by_a_digest(project):
    source = """
    class Net(nn.Linear):
        def forward(self, x, prompt):
            return super().forward(x) + len(prompt)

    def build(token):
        return Net(2, 2).eval(), (torch.ones(2), "my HUSH prompt")
    """
    project.write("net.py", source)
    flags = ("--paths", "onnx", "--device", "cpu", "--to", "ship", "--set", "token=HUSH")
    done = project.cli("export", "net.py", *flags)
    assert done.returncode == 0 and "HUSH" not in done.stdout + done.stderr
    assert not holding("HUSH", project.root, ("net.py", ".pyc"))
    model = runpy.run_path("ship/loader.py")["load"]()
    model(numpy.ones(2, numpy.float32), prompt="my HUSH prompt")
    with pytest.raises(ValueError, match="baked in"):
        model(numpy.ones(2, numpy.float32), prompt="another prompt")
