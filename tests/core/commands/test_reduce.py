"""`reduce`, and `--locate`, which shares its search."""

import subprocess
import sys

import pytest
import torch

import crosspath
from crosspath.paths.contract import Inputs, Target, Workload
from crosspath.paths.export.graph import export_stage

STACK = """
class Layer(nn.Linear):
    def __init__(self, faulty):
        super().__init__(8, 8)
        self.faulty = faulty

    def forward(self, x):
        h = super().forward(x).tanh()
        {fault}
        return x + h


def build():
    return nn.Sequential(*(Layer(index == 2) for index in range(6))).eval(), (torch.randn(4, 8),)
"""
FAULTS = {
    "inductor": "h = h * (1.1 if self.faulty and torch.compiler.is_compiling() else 1.0)",
    "xla": "if self.faulty and torch.compiler.is_compiling():\n            h.mul_(1.1)",
}


@pytest.mark.parametrize("path", FAULTS)
def test_a_fault_in_the_third_of_six_layers_is_found_at_its_line(project, path):
    project.write("net.py", STACK.format(fault=FAULTS[path]))
    (row,) = project.rows("run", "net.py", "--paths", path, "--locate").values()
    found = row["location"]
    assert (found["module"], found["file"]) == ("2", "net.py"), row
    assert found["line"] == project.line_of("net.py", "1.1")
    assert row["culprit"] == {"inductor": "Dynamo", "xla": "torch.export"}[path]


def test_a_fault_that_taking_apart_hides_is_said_to_vanish(project):
    project.model("net.py", "def forward(self, x):\n    return self.proj(x)")
    shy = """
        from crosspath.paths.eager import Eager

        def prepare(workload, target):
            def call(x):
                output = workload.module(x)
                return output + 1 if isinstance(output, torch.Tensor) else output

            return Eager(workload, target, call)
    """
    done = project.cli(
        "run", "net.py", "--paths", "shy", "--locate", env=project.plant_paths(shy=shy)
    )
    assert "made the fault vanish" in done.stdout


IN_A_HELPER = """
def pool(h, index):
    scaled = h.tanh() * 2
    return {op} + 1

class Net(nn.Linear):
    def forward(self, x, index):
        return pool(super().forward(x), index[:, None].expand(12, 16)).sin()

def build():
    return Net(16, 16).eval(), (torch.randn(12, 16), torch.randperm(12))
"""
WITHOUT_US = """
import runpy, sys
sys.modules["crosspath"] = sys.modules["net"] = None
runpy.run_path("r/repro.py")
"""


def reduced(project, op, path, *more, prelude="", env=None, status=0):
    project.write("net.py", prelude + IN_A_HELPER.format(op=op))
    flags = ("--paths", path, "--device", "cpu", "--out", "r", *more)
    done = project.cli("reduce", "net.py", *flags, env=env)
    assert done.returncode == status, done.stderr
    (row,) = crosspath.load("r").results
    return row


def assert_at_the_op(project, row, name, culprit):
    assert (row.ops, row.culprit) == ([name], culprit), row.missing
    assert (row.location.file, row.location.line) == ("net.py", project.line_of("net.py", " + 1"))


def exporter_has_the_mean():
    """In plain torch, so that a fault of ours cannot pass for their fix."""

    class Mean(torch.nn.Module):
        def forward(self, x, index):
            return torch.zeros(2).scatter_reduce(0, index, x, "mean", include_self=False)

    given = torch.tensor([1.0, 3.0]), torch.tensor([0, 0])
    (got,) = torch.onnx.export(Mean().eval(), given, dynamo=True, verbose=False)(*given)
    return got[0] == 2


def test_the_onnx_exporter_is_blamed_by_a_script_that_stands_alone(project):
    op = 'torch.zeros(12, 16).scatter_reduce(0, index, scaled, "mean", include_self=False)'
    if exporter_has_the_mean():
        pytest.skip("this release of the exporter has the mean")
    row = reduced(project, op, "onnx")
    assert_at_the_op(project, row, "scatter_reduce", "ONNX exporter")
    assert row.reduced_input == "repeated indices" and len(row.script.splitlines()) <= 40
    done = subprocess.run([sys.executable, "-c", WITHOUT_US], capture_output=True, text=True)
    assert done.returncode == 1 and all(w in done.stdout for w in ("expected:", "onnxruntime 1."))


def test_inductor_is_blamed_and_its_script_passes_once_the_fault_is_gone(project, monkeypatch):
    bug = "cpp.inject_relu_bug_TESTING_ONLY"
    row = reduced(project, "scaled.relu()", "inductor", "--compile-option", f"{bug}=accuracy")
    assert_at_the_op(project, row, "relu", "Inductor")
    assert not row.notice("script-passes")
    fixed = row.script.replace(f"options={{'{bug}': 'accuracy'}}", "backend='eager'")
    exec(compile(fixed, "fixed.py", "exec"), {"__name__": "fixed"})


def test_a_wrong_jax_rule_is_our_lowerings_fault(project):
    rule = "from crosspath.paths.xla import jax_rule\njax_rule('aten::atan')(lambda x: x)\n"
    row = reduced(project, "scaled.atan()", "xla", prelude=rule)
    assert_at_the_op(project, row, "atan", "our lowering")
    assert not row.notice("script-passes")


DIES_ON_ATAN = """
import os
from torch.overrides import TorchFunctionMode
from crosspath.paths.eager import TorchCallable

class Dying(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return os.abort() if func.__name__ == "atan" else func(*args, **kwargs or {})

def prepare(workload, target):
    def call(*args):
        with Dying():
            return workload.module(*args)
    return TorchCallable(workload, target, call)
"""


def test_a_crash_is_shrunk_too_and_a_budget_keeps_the_best_so_far(project):
    env = project.plant_paths(dies=DIES_ON_ATAN)
    row = reduced(project, "scaled.atan()", "dies", env=env)
    assert row.status == "crashed" and "only crosspath" in row.missing["script"]
    assert_at_the_op(project, row, "atan", "dies")
    hurried = reduced(project, "scaled.atan()", "dies", "--budget", "0.001", env=env)
    assert hurried.notice("out-of-budget") and "in time" in hurried.missing["ops"]
    assert hurried.culprit == "dies"


TRAINING = """
from torch.utils.checkpoint import checkpoint

class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 0)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)

class Net(nn.Linear):
    def __init__(self, fault):
        super().__init__(4, 4)
        self.fault = fault
        self.register_buffer("calls", torch.zeros(()))

    def counted(self, x):
        self.calls += 1
        return x.sin()

    def forward(self, x):
        if self.fault == "island":
            with torch.autocast("cpu", enabled=False):
                return F.linear(x, self.weight)
        h, is_eager = super().forward(x), not torch.compiler.is_compiling()
        if self.fault == "checkpoint":
            return checkpoint(self.counted, h, use_reentrant=False) if is_eager else self.counted(h)
        if self.fault == "backward" and is_eager:
            h = Doubles.apply(h)
        if self.fault == "hook" and is_eager:
            h.register_hook(lambda gradient: gradient * 3)
        return h.sin()

def build(fault):
    return Net(fault), (torch.randn(8, 4),)
"""


def located(project, fault, *more):
    project.write("net.py", TRAINING)
    flags = ("--train", "--set", f"fault={fault}", "--locate", "--device", "cpu")
    done = project.cli("run", "net.py", *flags, *more, "--out", "r")
    return crosspath.load("r").results[0], " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("fault", "culprit", "text"),
    [
        ("hook", "Dynamo", "register_hook"),
        ("backward", "Dynamo", "Doubles.apply"),
        ("checkpoint", "eager", "use_reentrant"),
    ],
)
def test_backward_code_is_named_if_eager_without_it_gives_the_same(project, fault, culprit, text):
    row, page = located(project, fault, "--paths", "torch:eager")
    assert (row.culprit, row.location.line) == (culprit, project.line_of("net.py", text))
    assert ("eager is the odd one" in page) == (culprit == "eager") and not row.cure


def test_a_setting_is_named_once_it_has_cured_the_fault(project):
    weight, x = torch.randn(4, 4, requires_grad=True), torch.randn(8, 4)
    with torch.autocast("cpu"), torch.enable_grad():
        island = torch.autocast("cpu", enabled=False)(lambda weight: x @ weight)
        output = torch.compile(lambda weight: island(weight), backend="aot_eager")(weight)
    if torch.allclose(torch.autograd.grad(output, weight, x)[0], x.T @ x, atol=1e-4):
        pytest.skip("this release keeps the backward pass in float32")
    flags = ("--paths", "torch:aot_eager", "--autocast", "--dtype", "bfloat16")
    row, page = located(project, "island", *flags)
    assert (row.culprit, row.cure) == ("torch:aot_eager", "backward_pass_autocast=off")
    assert row.location.line == project.line_of("net.py", "F.linear") and row.cure_code in page


def test_the_exported_graph_is_checked_with_a_backward_pass():
    workload = Workload(torch.nn.Linear(2, 1), Inputs((torch.ones(3, 2),)), train=True)
    target = Target(torch.device("cpu"), "float32")
    stage = export_stage(lambda graph, *given: graph(*given)).prepare(workload, target)
    got = stage.read(stage.call(stage.bind(workload.inputs)))
    eager = workload.step(workload.module, workload.inputs, target.mixed_precision())
    assert all(got[name].equal(gradient) for name, gradient in eager.gradients.items())


STALLS = """
class Net(nn.Linear):
    def forward(self, x):
        stalls = (self.total > LAST) & torch.compiler.is_compiling()
        self.total += torch.where(stalls, 0, 1)
        return super().forward(x)

def build():
    net = Net(4, 4).eval()
    net.register_buffer("total", torch.zeros(()))
    return net, (torch.randn(2, 4),)
"""


def test_a_fault_in_a_later_step_gets_a_script_that_passes_once_it_is_mended(project, monkeypatch):
    project.write("stalls.py", STALLS.replace("LAST", "2.5"))
    project.cli("reduce", "stalls.py", "--paths", "torch:eager", "--device", "cpu", "--out", "r")
    (row,) = crosspath.load("r").results
    assert (row.culprit, row.first_bad_step) == ("Dynamo", 4)
    assert row.location.line == project.line_of("stalls.py", "+=") and "crosspath" not in row.script
    assert row.notice("script-imports") and not row.notice("script-passes")
    project.write("stalls.py", STALLS.replace("LAST", "1000"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    exec(compile(row.script, "repro.py", "exec"), {"__name__": "mended"})
    del sys.modules["stalls"]


AT_ATAN = """
from torch.overrides import TorchFunctionMode
from crosspath.paths.eager import TorchCallable

class Narrow(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {{}})
        return {} if func.__name__ == "atan" and result.dtype == torch.float32 else result

def prepare(workload, target):
    return TorchCallable(workload, target, lambda *args: call(workload.module, args))

def call(module, args):
    with Narrow():
        return module(*args)
"""


def test_a_plain_run_names_the_line_where_a_path_loses_precision_or_overflows(project):
    project.write("net.py", IN_A_HELPER.format(op="scaled.atan()"))
    planted = {"coarse": "result.half().float()", "overflows": "result * 1e30 * 1e30 / 1e30"}
    planted["off"] = "result * 2"
    env = project.plant_paths(**{name: AT_ATAN.format(how) for name, how in planted.items()})
    rows = project.rows("run", "net.py", "--paths", ",".join(planted), "--device", "cpu", env=env)
    assert [row["status"] for row in rows.values()] == ["imprecise", "wrong", "wrong"]
    lines = [row["location"] and row["location"]["line"] for row in rows.values()]
    assert lines == [project.line_of("net.py", "atan")] * 2 + [None]
