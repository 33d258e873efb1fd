"""One verdict in every command and gate, with no false alarm."""

import copy
import json

import pytest
import torch
from torch import nn

import crosspath
from crosspath.base.notices import notice
from crosspath.records.checks import Trial

PLANTED = """
from crosspath.paths.eager import Eager

def prepare(workload, target):
    def call(*args, **kwargs):
        x, output = (args or [*kwargs.values()])[0], workload.module(*args, **kwargs)
        {}
    return Eager(workload, target, call)
"""
PLAIN = "def forward(self, x):\n    return self.proj(x)"
CALLS = "calls = lambda: [(torch.randn(n, 4),) for n in (16, 24)]"
# Adding and taking away 16 drops the low bits, as a sum in half precision does.
ROUNDS_WHEN_COMPILED = """
def forward(self, x):
    y = self.proj(x)
    return torch.ops.test.coarse(y) if torch.compiler.is_compiling() else y
"""
COARSE = """
@torch.library.custom_op("test::coarse", mutates_args=())
def coarse(x: torch.Tensor) -> torch.Tensor:
    return x + 16 - 16

coarse.register_fake(torch.empty_like)
"""
CPU = {"device": "cpu", "progress": False}


def test_rounding_has_one_status_in_run_shapes_tune_and_export(project):
    project.model("net.py", ROUNDS_WHEN_COMPILED, "torch.randn(16, 4)", COARSE + CALLS)
    options = {"dtype": "float16", "paths": "inductor", "threads": 1, **CPU}
    runs = [
        crosspath.run("net.py", **options),
        crosspath.shapes("net.py", **options | {"paths": "inductor:dynamic"}),
        crosspath.export("net.py", to="ship", **options),
        crosspath.tune("net.py", budget=0.1, **options),
    ]
    for run in runs:
        row = next(row for row in run.results if row.compiler == "inductor")
        assert row.status == "imprecise" and "right in float32" in row.reason, run.command
    assert not (project.root / "ship/loader.py").exists()


def test_rounding_is_imprecise_in_generate_too_and_quantizing_shows_its_cost(project):
    env = project.plant_paths(coarse=PLANTED.format("return output + 32 - 32"))
    sizes = [word for size in ("layers=1", "dim=64", "vocab=64") for word in ("--set", size)]
    flags = ("generate", "llama-model", *sizes, "--new-tokens", 3, "--device", "cpu")
    (row,) = project.rows(*flags, "--paths", "coarse", "--dtype", "float16", env=env).values()
    assert row["status"] == "imprecise", row["reason"]
    done = project.cli(*flags, "--paths", "eager", "--quantize", "int8", "--out", "o")
    plain, quantised = crosspath.load("o").results
    costs = [line.split() for line in done.stdout.splitlines() if line.startswith("eager+int8 ")]
    assert float(costs[1][1]) == pytest.approx(quantised.quantization_error, rel=0.06)
    assert quantised.quantization_error > 100 * plain.error


HIDES = PLANTED.format("return output + (x < 0).any()")
LARGE = """
class Net(nn.Module):
    def forward(self, x):
        return x.repeat(300_000, 1)

def build():
    return Net().eval(), (torch.rand(4, 8) + 0.5,)
"""


def test_a_finding_fails_strict_even_if_time_would_have_left_its_trial_out(project):
    slow = "def forward(self, x):\n    __import__('time').sleep(0.07)\n    return x + 1"
    project.model("net.py", slow, "torch.rand(4, 8)")
    flags = ("run", "net.py", "--paths", "hides", "--device", "cpu", "--out", "o")
    env = project.plant_paths(hides=HIDES)
    assert project.cli(*flags, env=env).returncode == 0
    (hurried,) = crosspath.load("o").results
    assert hurried.is_correct and hurried.notice("trials-left-out")
    assert project.cli(*flags, "--strict", env=env).returncode == 1
    (row,) = crosspath.load("o").results
    assert row.status == "ok" and [trial.name for trial in row.findings] == ["other signs"]


class WrongOnNegatives(nn.Module):
    """Only where it is traced."""

    def forward(self, x):
        fault = (x < 0).any() if torch.compiler.is_compiling() else 0
        return x + fault


def test_a_finding_fails_the_pytest_gate(crosspath):
    with pytest.raises(AssertionError, match="onnx: wrong on the trial with other signs"):
        crosspath.assert_paths_agree(WrongOnNegatives().eval(), torch.rand(4, 8), paths="onnx")


def test_what_ships_gets_every_trial_however_large_its_output(project):
    forward = "x = x + (x < 0).any() if torch.compiler.is_compiling() else x\n        return"
    project.write("net.py", LARGE.replace("return", forward, 1))
    run = crosspath.export("net.py", to="ship", paths="onnx", **CPU)
    assert not run.passed and "trial with other signs" in run.results[0].missing["files"]


@pytest.fixture(scope="module")
def timed_run(module_project):
    module_project.model("net.py", PLAIN)
    env = module_project.plant_paths(twin=PLANTED.format("return output"))
    module_project.rows(
        "run", "net.py", "--paths", "twin", "--device", "cpu", "--out", "o", env=env
    )
    return crosspath.load(module_project.root / "o")


def edited(run, **fields):
    run = copy.deepcopy(run)
    vars(run.results[0]).update(fields)
    return run


def test_a_new_finding_is_a_regression_and_an_old_or_mended_one_is_not(timed_run):
    first, *others = timed_run.results[0].trials
    faulty = edited(timed_run, trials=[Trial(first.name, status="wrong", reason="off"), *others])
    (change,) = crosspath.diff(timed_run, faulty).results[0].changes
    assert change.regression and f"{first.name}, it was ok, and is now wrong" in change.message
    assert crosspath.diff(faulty, faulty).passed and crosspath.diff(faulty, timed_run).passed
    assert not crosspath.diff(edited(timed_run, trials=[]), faulty).passed
    blind = edited(timed_run, trials=[], notices=[notice("trials-failed", why="no room")])
    assert not blind.passed and not crosspath.diff(timed_run, blind).passed


@pytest.mark.parametrize(
    "before, after, named",
    [
        ({}, {"submodule": "proj"}, "--submodule"),
        ({}, {"input_shapes": [[300, 4]]}, "input shapes"),
        ({"new_tokens": 4}, {"new_tokens": 16}, "--new-tokens"),
        ({"prompt_digest": "a"}, {"prompt_digest": "b"}, "prompt"),
    ],
)
def test_the_speed_of_unlike_workloads_is_not_judged(timed_run, before, after, named):
    assert timed_run.results[0].input_shapes == [[3, 4]]
    (row,) = crosspath.diff(edited(timed_run, **before), edited(timed_run, **after)).results
    assert row.slowdown is None and row.missing["slowdown"] == f"the runs differ in {named}"


LONG_SUM = """
class Net(nn.Module):
    def forward(self, x):
        return x.cumsum(-1)

def build():
    return Net().eval(), (torch.rand(1, 200_000) * 1e-3 + 1.1,)
"""
ONE_BY_ONE = "return torch.from_numpy(x.numpy().cumsum(-1))"
NO_FLOAT64 = "assert x.dtype == torch.float32\n        "


def test_a_long_sum_is_imprecise_and_a_fault_beside_it_is_wrong(project):
    project.write("net.py", LONG_SUM)
    env = project.plant_paths(
        plain=PLANTED.format(ONE_BY_ONE),
        narrow=PLANTED.format(NO_FLOAT64 + ONE_BY_ONE),
        scaled=PLANTED.format("return output * 1.0005"),
        narrow_and_off=PLANTED.format(NO_FLOAT64 + "return output * 1.05"),
    )
    paths = "plain,narrow,scaled,narrow_and_off"
    rows = project.rows("run", "net.py", "--paths", paths, "--device", "cpu", env=env)
    assert [row["status"] for row in rows.values()] == ["imprecise"] * 2 + ["wrong"] * 2
    assert "right in float64" in rows["plain"]["reason"]
    assert "adds each sum in one float32" in rows["narrow"]["reason"]
    assert "wrong" not in json.dumps([rows[path]["trials"] for path in ("plain", "narrow")])


def test_a_long_sum_is_no_finding_on_our_own_inputs_and_a_hidden_lower_precision_is(project):
    project.write("net.py", LONG_SUM.replace("200_000) * 1e-3 + 1.1", "20_000)"))
    on_ties = (
        "if len(x.unique()) > 4 or x.dtype != torch.float32:\n            return output\n        "
    )
    env = project.plant_paths(
        plain=PLANTED.format(on_ties + ONE_BY_ONE),
        narrow=PLANTED.format(on_ties + "return output.half().float()"),
    )
    project.model("short.py", PLAIN)
    for model, path in (("net.py", "plain"), ("short.py", "narrow")):
        project.cli(
            "run", model, "--paths", path, "--strict", "--device", "cpu", "--out", path, env=env
        )
    (plain,), (narrow,) = (crosspath.load(path).results for path in ("plain", "narrow"))
    assert plain.is_correct and any("one float32" in (each.reason or "") for each in plain.trials)
    assert [(each.name, each.status) for each in narrow.findings] == [("ties", "imprecise")]


def test_an_alias_is_wrong_only_if_a_call_changes_what_it_lies_in(project):
    env = project.plant_paths(returns_input=PLANTED.format("return x"))
    project.model("same.py", "def forward(self, x):\n    return x * 1.0")
    project.model("changes.py", "def forward(self, x):\n    return x.add_(1).clone()")
    flags = ("--paths", "returns_input", "--device", "cpu", "--out", "o")
    project.cli("run", "same.py", "changes.py", *flags, env=env)
    same, changes = crosspath.load("o").results
    assert same.is_correct and "output lies in input x" in same.warnings[0]
    assert changes.status == "wrong" and "shares memory with input x" in changes.reason


LAZY = """
class Tables:
    def __init__(self):
        self.scale = None

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", None)
        self.tables = Tables()

    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(4.0)
        if self.shift is None:
            self.shift = torch.ones(4)
        if self.tables.scale is None:
            self.tables.scale = torch.full((4,), 2.0)
        return x * self.table * self.tables.scale + self.shift

def build(rows=3):
    return Net().eval(), (torch.randn(rows, 4),)
"""


def test_tensors_that_a_first_call_makes_survive_snapshots(project):
    project.write("net.py", LAZY)
    run = crosspath.run("net.py", paths="eager,onnx", **CPU)
    assert run.passed and not run.results[0].warnings[1:], str(run)
    assert [trial.status for trial in run.results[1].trials] == ["ok"] * 4
    swept = crosspath.shapes("net.py", {"rows": [3, 5]}, paths="eager,xla:buckets", **CPU)
    assert swept.passed and not any(s.raised for row in swept.results for s in row.steps), str(
        swept
    )


def test_a_flag_that_a_first_call_sets_is_left_with_the_hook_that_it_stands_for(project):
    forward = """
        def forward(self, x):
            if not hasattr(self, "is_hooked"):
                self.is_hooked = True
                self.proj.register_forward_hook(lambda module, args, output: output * 2)
            return self.proj(x)
    """
    project.model("net.py", forward)
    (row,) = crosspath.run("net.py", paths="eager", **CPU).results
    assert row.is_correct and row.reference == "float64" and row.error < 1e-6


GROWS = """
class Cache:
    rows = None

class Net(nn.Module):
    def forward(self, x, cache, steps):
        cache.rows = x if cache.rows is None else torch.cat([cache.rows, x])
        assert len(cache.rows) == 1, "the cache was not put back"
        steps.add_(1)
        return cache.rows.sum(0) * steps

def build():
    return Net().eval(), (torch.randn(1, 8), Cache(), torch.zeros(()))
"""


def test_an_object_that_a_call_changes_is_put_back_and_its_tensors_are_judged(project):
    project.write("net.py", GROWS)
    env = project.plant_paths(forgets=PLANTED.format("args[1].rows = x * 0\n        return output"))
    rows = project.rows(
        "run", "net.py", "--paths", "eager,onnx,forgets", "--device", "cpu", env=env
    )
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "wrong"]
    assert rows["eager"]["latency_ms"] and rows["eager"]["kernels"] and rows["onnx"]["latency_ms"]
    assert rows["forgets"]["reason"].startswith("input cache.rows: ")
    assert crosspath.export("net.py", to="ship", paths="onnx", **CPU).passed
    outputs = json.loads((project.root / "ship/manifest.json").read_text())["outputs"]
    assert [port["name"] for port in outputs] == ["output", "cache_rows_next"]


def test_a_gpu_is_busy_only_if_its_load_lasts(monkeypatch):
    from crosspath.verify import devices

    monkeypatch.setattr(devices, "_LOAD_FADES_S", 0.2)
    fading = iter([90, 40, 0])
    monkeypatch.setattr(devices.machine, "gpu_load", lambda uuid: next(fading))
    assert devices.lasting_gpu_load("a") is None
    monkeypatch.setattr(devices.machine, "gpu_load", lambda uuid: 55)
    assert devices.lasting_gpu_load("a") == 55
