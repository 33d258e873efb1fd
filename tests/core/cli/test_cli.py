import json
import subprocess
import sys
from pathlib import Path

import pytest

from crosspath.runtime import machine

STORED = Path(__file__).parents[2] / "data" / "run-format-1.json"
BAD_FLAGS = [
    ("lama", "Did you mean 'llama'?"),
    ("openai/whisper-tiny", "Did you mean 'hf:openai/whisper-tiny'?"),
    ("nett.py", "Did you mean 'net.py'?"),
    ("missing.pt2", "there is no file missing.pt2"),
    ("llama --paths eager,inducter", "Did you mean 'inductor'?"),
    ("llama --paths jax", "Did you mean 'xla'?"),
    ("llama --device gpu", "Did you mean 'cuda'?"),
    ("llama --dtype float61", "Did you mean 'float16'?"),
    ("llama --dtype float32 --autocast", "--autocast does not go with float32"),
    ("llama --set sq=4", "Did you mean 'seq'?"),
    ("llama --set seq=0", "1 or more"),
    ("llama --set seq", "is not KEY=VALUE"),
    ("llama --threads 0", "above 0"),
    ("llama --timeout nan", "above 0"),
    ("llama --format jsn", "Did you mean 'json'?"),
    ("llama --out net.py", "it is a file"),
    ("llama --out net.py/below", "Give --out a writable folder"),
]
BAD_MODELS = [
    ("net.py:raises", "raises() raised KeyError: 'weights' (at net.py:5)"),
    ("net.py:bare", "bare() returned a Linear, but it must return (module, args)"),
    ("net.py:raises --set widht=3", "Did you mean 'width'?"),
    ("net.py:mismatched", "does not run in eager PyTorch"),
    ("net.py", "has no function 'build'. It defines: raises, bare, mismatched"),
    ("llama --set heads=7", "does not divide into 7 heads"),
    ("llama --paths inductor --compile-option fulgraph=true", "Did you mean 'fullgraph'?"),
    ("llama --device cuda:99", "cuda:99"),
]


@pytest.mark.parametrize("arguments, message", BAD_FLAGS + BAD_MODELS)
def test_bad_input_gets_one_message_and_exit_2_before_any_compile(project, arguments, message):
    source = """
        def raises(width=1): return {}["weights"]
        def bare(): return nn.Linear(2, 2)
        def mismatched(): return nn.Linear(2, 2), (torch.ones(3),)
        """
    project.write("net.py", source)
    done = project.cli("run", "--paths", "eager", *arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and done.stderr.count("error: ") == 1
    assert "Traceback" not in done.stderr and "verifying" not in done.stderr
    assert not (project.root / ".crosspath").exists()


def test_a_traceback_comes_when_it_is_asked_for(project):
    project.write("net.py", "def build(): return 1 / 0")
    done = project.cli("run", "net.py", "--paths", "eager", "--traceback")
    assert "return 1 / 0" in done.stderr and done.returncode == 2


@pytest.mark.parametrize("arguments", [["--help"], ["models"], ["report", STORED]], ids=str)
def test_reading_commands_never_import_a_compiler(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "crosspath", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "jax", "onnxruntime"}
    assert "llama" in done.stdout or "Tune and ship:" in done.stdout


def test_doctor_tries_each_tool_and_names_the_fix(project):
    done = project.cli("doctor", "--format", "json", env={"CXX": "/no/such/compiler"})
    assert done.stdout, done.stderr
    found = {finding["subject"]: finding for finding in json.loads(done.stdout)["results"]}
    assert all(found[f"{path} on cpu"]["works"] for path in ("eager", "onnx", "xla"))
    assert not found["inductor on cpu"]["works"] and "g++" in found["inductor on cpu"]["fix"]
    assert found["eager on cuda"]["works"] == machine.torch_has_gpu()
