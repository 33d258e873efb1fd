"""`run` from end to end, on the real compilers."""

import json
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import crosspath
from crosspath.runtime import machine
from marks import needs_later_torch

FAULTY = """
from crosspath.paths.eager import Eager

class Faulty(Eager):
    def call(self, bound):
        {before}
        output, bound = super().call(bound)
        {after}
        return output, bound

def prepare(workload, target):
    return Faulty(workload, target, workload.module)
"""
STATEFUL = """
def forward(self, x):
    self.total.add_(x.sum(0))
    return self.proj(x) + self.total
"""


@pytest.fixture(scope="module")
def llama(module_project):
    module_project.write("models/__init__.py", "raise SystemExit('the wrong models package')")
    flags = ("--set", "dim=128", "--device", "cpu", "--out", "kept", "--strict")
    # The one compile of the suite that starts from nothing, as a user's first does.
    done = module_project.spawn("run", "llama", *flags, env={"CROSSPATH_CACHE": ""})
    assert done.returncode == 0, done.stdout + done.stderr
    return done, json.loads((module_project.root / "kept/run.json").read_text())


def test_llama_is_ok_on_four_paths_with_every_figure(llama):
    rows = {row["path"]: row for row in llama[1]["results"]}
    assert {path: row["status"] for path, row in rows.items()} == dict.fromkeys(
        ("eager", "inductor", "onnx", "xla"), "ok"
    )
    assert len({row["fingerprint"] for row in rows.values()}) == 1
    for row in rows.values():
        assert 0 < row["error"] < 1e-6 and row["reference"] == "float64"
        assert (
            0 < row["latency_ms"]["low"] <= row["latency_ms"]["median"] <= row["latency_ms"]["high"]
        )
        assert row["kernel_count"] > 0 and row["peak_memory_bytes"] > 0 and row["interleaved"]
        is_compiled = row["path"] != "eager"
        assert (row["compile_s"] > 0) == is_compiled
        assert [trial["status"] for trial in row["trials"]][:2] == ["ok"] * 2 * is_compiled
        # Other tests disturb this timing. test_ratios.py has timings that they cannot.
        assert bool(row["versus_eager"] or row["missing"].get("versus_eager")) == is_compiled
    assert 7 < rows["inductor"]["kernel_count"] < rows["eager"]["kernel_count"]
    assert (rows["inductor"]["graphs"], rows["inductor"]["breaks"]) == (1, [])


def test_the_table_fits_and_the_stored_run_prints_it_again(llama, module_project):
    done, stored = llama
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert "compiling" in done.stderr and "compiling" not in done.stdout
    assert module_project.cli("report", "kept").stdout == done.stdout
    assert stored["format"] == 1 and stored["environment"]["versions"]["torch"]
    assert stored["environment"]["settings"]["params"] == {"dim": 128}


def test_planted_faults_are_wrong_and_never_win(project):
    project.model("net.py", STATEFUL)
    env = project.plant_paths(
        off=FAULTY.format(before="", after="output = output * 1.0005"),
        nan=FAULTY.format(before="", after="output[1, 2] = torch.nan"),
        stale=FAULTY.format(before="self.reset()", after=""),
    )
    paths = "eager,off,nan,stale"
    done = project.cli("run", "net.py", "--paths", paths, "--strict", "--out", "o", env=env)
    eager, off, nan, stale = crosspath.load("o").results
    assert done.returncode == 1 and "Use eager" in done.stdout
    assert [row.status for row in (eager, off, nan, stale)] == ["ok", "wrong", "wrong", "wrong"]
    assert "RMS error 5.0e-04" in off.reason and "NaN" in nan.reason and "call 2" in stale.reason
    assert {row.versus_eager for row in (off, nan, stale)} == {None}
    assert "the model keeps state between calls: self.total" in eager.notes


def test_what_the_model_prints_stays_out_and_randomness_blames_no_path(project):
    project.model(
        "net.py",
        """
        def forward(self, x):
            import os
            os.write(1, b'{"results": "from C"}')
            return F.dropout(self.proj(x))
        """,
        more="print('at import')",
    )
    rows = project.rows("run", "net.py", "--paths", "eager,eager", "--memory", "0.5")
    assert list(rows) == ["eager", "eager #2"]
    for row in rows.values():
        assert row["status"] == "ok" and row["error"] < 1e-6
        assert row["interleaved"] is False and "ran in turn" in " ".join(row["warnings"])


def test_every_form_of_model_runs_with_its_own_settings(project):
    project.write("zoo/__init__.py", "")
    project.write("zoo/parts.py", "class Net(nn.Linear): pass")
    project.write(
        "zoo/nets.py",
        """
        from .parts import Net
        def make(width=2):
            return Net(width, 3), (), {"input": torch.randn(5, width)}
        """,
    )
    torch.export.save(torch.export.export(nn.Linear(4, 2), (torch.ones(1, 4),)), "saved.pt2")
    models = ["zoo.nets:make", "zoo/nets.py:make", "saved.pt2", "rmsnorm"]
    run = crosspath.run(
        models, paths="eager", params={"width": 7, "dim": 8}, dtype="bf16", device="cpu"
    )
    assert [(row.status, row.dtype) for row in run.results] == [("ok", "bfloat16")] * 4
    assert [row.params for row in run.results] == [{"width": 7}, {"width": 7}, {}, {"dim": 8}]
    assert [row.mode for row in run.results] == ["train", "train", "eval", "eval"]
    assert "training mode" in run.results[0].warnings[0]
    assert run.results[0].weight_bytes == 2 * (7 * 3 + 3)


def test_a_transformers_model_gets_inputs_made_for_it(project):
    import transformers

    config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=1, vocab_size=50, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    rows = project.rows(
        "run", "hf:tiny", "--set", "seq=8", "--paths", "onnx,xla", "--device", "cpu"
    )
    assert [(row["status"], row["reason"]) for row in rows.values()] == [("ok", None)] * 2
    assert rows["xla"]["outputs"][0]["name"] == "output['logits']"


def test_a_live_module_is_compared_without_being_changed(project):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, *, scale):
            return {"sum": self.total.add_(x * scale) + 1}

    module = Counter().eval()
    run = crosspath.compare(module, (torch.ones(3),), {"scale": 2}, paths="xla", warm_cache=True)
    assert (run.results[0].model, run.results[0].status) == ("Counter", "ok")
    assert run.results[0].warm_compile_s > 0
    assert not module.total.any() and not list(project.root.iterdir())
    module.lock = threading.Lock()
    with pytest.raises(crosspath.CrosspathError, match=r"cannot be sent to a worker.*lock"):
        crosspath.compare(module, (torch.ones(3),), {"scale": 2})


@needs_later_torch("the CPU has candidates to time without freezing")
def test_freezing_and_autotuning_show_that_they_took_effect(project):
    project.model("net.py", "def forward(self, x):\n    return self.proj(x).relu()")
    paths = "inductor:freezing,inductor:max-autotune,inductor:cudagraphs"
    freezing, autotune, graphs = project.rows(
        "run", "net.py", "--paths", paths, "--device", "cpu"
    ).values()
    assert freezing["status"] == autotune["status"] == "ok"
    assert freezing["took_effect"] and "weights are constants" in " ".join(freezing["notes"])
    # On the CPU, Inductor has candidates to time only for frozen weights.
    assert not autotune["took_effect"] and "autotuning did not take" in autotune["warnings"][0]
    assert not autotune["compile_overlapped"]
    flags = ("--paths", "inductor:max-autotune", "--compile-option", "freezing=true")
    (frozen,) = project.rows("run", "net.py", *flags, "--device", "cpu").values()
    assert frozen["took_effect"] and frozen["details"]["autotuned_ops"] == 1
    assert (graphs["status"], graphs["reason"]) == ("unsupported", "CUDA graphs need a CUDA device")


def test_inductor_never_passes_eager_off_as_compiled(project):
    project.model(
        "skipped.py",
        """
        def forward(self, x):
            for _ in range(2):
                x = x.sin() if x.sum() > 0 else x.cos()
            return x
        """,
    )
    forward = "def forward(self, x):\n    self.count += 1\n    return x + self.count"
    project.model("counting.py", forward)
    options = {"recompile_limit": 2}
    run = crosspath.run(["skipped.py", "counting.py"], paths="inductor", compile_options=options)
    skipped, counting = run.results
    assert skipped.status == "unsupported" and skipped.latency_ms is None
    assert f"skipped.py:{project.line_of('skipped.py', 'x.sum()')}" in skipped.reason
    assert (counting.status, counting.compiles, counting.took_effect) == ("ok", 2, False)
    assert "recompile limit after 2 compiles" in counting.warnings[0]
    assert "self.count" in counting.warnings[0]


def test_other_load_on_the_machine_is_flagged(project):
    if machine.usable_cores() < len(machine.allowed_cpus()):
        pytest.skip("under a CPU quota, the load is spread over cores that no worker uses")
    spin = [sys.executable, "-c", "while True: pass"]
    hogs = [subprocess.Popen(spin) for _ in machine.allowed_cpus()]
    try:
        run = crosspath.run("rmsnorm", paths="eager", device="cpu")
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert run.results[0].warnings[0].startswith("disturbed: other processes")


def test_a_model_that_acts_otherwise_when_traced_is_not_blamed_on_the_compilers(project):
    source = """
        def build():
            layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
            padding = {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [2]])}
            return nn.TransformerEncoder(layer, 1).eval(), (torch.randn(2, 4, 8),), padding
    """
    project.write("net.py", source)
    said = " ".join(
        project.cli("run", "net.py", "--paths", "onnx", "--device", "cpu").stdout.split()
    )
    assert "enable_nested_tensor=False" in said
    assert "onnxruntime::" not in said
