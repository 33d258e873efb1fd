"""Consecutive steps, random models, and values that are held to their own precision."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import crosspath
from crosspath.verify.draws import SameDraws
from crosspath.verify.provenance import Precisions

# A path that is eager, with the model's `compiled` flag set during its calls.
FLAGGED = """
from crosspath.paths.eager import Eager

CAPABILITIES = {"takes_draws": TAKES}

def prepare(workload, target):
    def call(*args):
        nn.Module.compiled = "twin" if target.same_draws else "timed"
        try:
            return workload.module(*args)
        finally:
            nn.Module.compiled = None
    return Eager(workload, target, call)
"""
STEP = """
nn.Module.compiled = None

class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.first, self.last = fault, nn.Linear(8, 16), nn.Linear(16, 1)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.count += 1
        fault = self.fault if self.compiled and self.count >= 5 else None
        h = self.first(x)
        if fault == "gradient":
            h.register_hook(lambda gradient: gradient * 1.3)
        if fault != "buffer":
            self.mean.lerp_(h.detach().mean(0).to(self.mean.dtype), 0.5)
        return (self.last(F.dropout(h, 0.2)) - 1).square().mean()

def build(fault=None, autocast=False):
    net = Net(fault)
    optimiser = torch.optim.AdamW(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 3, 0.5)

    def step(x):
        with torch.autocast("cpu", enabled=autocast):
            loss = net(x)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        return loss.detach()

    return step, (torch.randn(16, 8),)

calls = lambda: [(torch.randn(16, 8) + n,) for n in range(2)]
"""


def run(project, *flags, paths="flagged"):
    env = project.plant_paths(
        flagged=FLAGGED.replace("TAKES", "True"), apart=FLAGGED.replace("TAKES", "False")
    )
    done = project.cli(
        "run", "net.py", "--paths", paths, "--device", "cpu", "--out", "o", *flags, env=env
    )
    assert done.returncode == 0, done.stderr
    return crosspath.load("o").results, " ".join(done.stdout.split())


def test_a_buffer_that_stops_in_a_later_step_is_found_by_default_under_autocast(project):
    project.write("net.py", STEP)
    (row,), page = run(project, "--set", "fault=buffer", "--set", "autocast=true")
    line = project.line_of("net.py", "lerp_")
    assert row.status == "wrong" and f"fault at step 5, in self.net.mean, at net.py:{line}." in page
    assert "on cpu, autocast to bfloat16" in page and "float32" not in page


def test_a_step_functions_own_gradient_is_named_with_the_line_that_uses_its_weight(project):
    project.write("net.py", STEP)
    (row,), _ = run(project, "--set", "fault=gradient", "--steps", 6)
    assert (row.status, row.first_bad_step, row.steps_compared) == ("wrong", 5, 6)
    assert row.first_bad_value.startswith("gradient of self.net.first.")
    assert row.first_bad_line == f"net.py:{project.line_of('net.py', 'self.first(x)')}"
    assert [drift > 0 for _, drift, _ in row.drift_by_step] == [False] * 4 + [True] * 2
    assert (
        "A ring marks the first bad step" in project.cli("report", "o", "--format", "html").stdout
    )


def test_a_step_with_dropout_and_a_schedule_follows_eager_where_it_can_take_its_draws(project):
    project.write("net.py", STEP)
    (right, apart), page = run(project, "--steps", 7, paths="torch:eager,apart")
    assert right.is_correct and "torch:eager follows eager for 7 steps" in page
    assert right.first_bad_step is None and right.drift < 1e-5 and right.control_drift > 0
    assert (apart.status, apart.error, apart.drift) == ("unverified", None, None)
    assert "draws its own random numbers" in apart.reason


REDRAWS = """
nn.Module.compiled = None

class Drop(torch.autograd.Function):
    @staticmethod
    def forward(context, x, redraws):
        mask = torch.rand_like(x) > 0.3
        context.mask = torch.rand_like(x) > 0.3 if redraws else mask
        return x * mask

    @staticmethod
    def backward(context, gradient):
        return gradient * context.mask, None

class Net(nn.Linear):
    def forward(self, x):
        return Drop.apply(super().forward(x), self.compiled == "timed")

def build():
    return Net(32, 32), (torch.randn(16, 32),)
"""


def test_timed_kernels_whose_backward_draws_another_mask_are_wrong(project):
    project.write("net.py", REDRAWS)
    (row,), _ = run(project, "--train")
    assert (row.status, row.error) == ("wrong", None)
    assert "disagrees with its own forward pass" in row.reason


def test_inductor_takes_eagers_draws_through_strides_and_a_checkpoint(project):
    forward = """
        def forward(self, x):
            inner = lambda x: F.dropout(self.proj(x).T, 0.3)
            return torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)
    """
    project.model("net.py", forward, "torch.randn(16, 4)", "import torch.utils.checkpoint")
    (row,), _ = run(project, "--train", "--steps", 3, paths="inductor")
    assert row.is_correct and row.error < 1e-5 and row.steps_compared == 3, row.reason
    assert row.notice("same-draws").figures["weights"] == 1
    assert {trial.status for trial in row.trials} == {"ok"}


KINK = """
nn.Module.compiled = None

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(1.0, 9.0))

    def forward(self, x):
        return F.relu(self.weight - x + (5e-7 if self.compiled else 0))

def build():
    return Net(), (torch.eye(8)[0],)
"""


def test_a_relu_that_rounding_flips_is_no_fault(project):
    project.write("net.py", KINK)
    (row,), _ = run(project, "--train", "--steps", 2)
    assert row.is_correct and row.notice("steps-flipped"), row.reason


def test_an_exported_graph_is_judged_from_the_state_that_it_carries(project):
    forward = """
        def forward(self, x):
            stalls = (self.total > 3.5) & torch.compiler.is_compiling()
            self.total += torch.where(stalls, 0, 1)
            return self.proj(x) + self.total
    """
    project.model("net.py", forward)
    page = " ".join(project.cli("reduce", "net.py", "--paths", "onnx", "--steps", 6).stdout.split())
    assert "onnx has a fault at step 5, in self.total" in page and "culprit torch.export" in page


def test_a_float32_region_inside_autocast_is_held_to_float32(project):
    forward = """
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                island = self.proj(x)
            both = island, self.proj(x)
            return [y * 1.001 for y in both] if self.compiled else both
    """
    project.model("net.py", forward, more="nn.Module.compiled = None")
    (row,), _ = run(project, "--autocast")
    assert {check.name: check.status for check in row.outputs} == {
        "output[0]": "wrong",
        "output[1]": "ok",
    }
    assert row.status == "wrong" and "eager computes it in float32 alone" in row.reason


def test_half_precision_is_followed_through_views_statistics_and_python_numbers():
    x, norm, table = torch.randn(4, 4), nn.BatchNorm1d(4), torch.zeros(2, 4)
    with Precisions() as seen:
        plain, rounded = x.sin(), x.bfloat16().float()
        norm(rounded)
        table[0] = rounded[0]
        later = plain * rounded.sum().item()
    lowest = [seen.lowest(value) for value in (plain, norm.running_var, table, later)]
    assert lowest == [None, *["bfloat16"] * 3]


@pytest.mark.parametrize(
    "draw", [F.dropout, torch.rand_like, torch.randn_like, torch.Tensor.normal_]
)
def test_draws_are_the_same_at_any_dtype_and_strides(draw):
    draws, found = SameDraws(torch.device("cpu")), []
    for like in (torch.ones(20, 20), torch.ones(20, 20, dtype=torch.float64).T):
        with draws.seeded(1):
            found.append(draw(like).float())
    assert torch.allclose(*found) and found[0].std() > 0.2 and not draws.beyond


LOSES_AN_UPDATE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 16)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += (self.count < 4) if torch.compiler.is_compiling() else 1
        return (F.dropout(self.proj(x), 0.2) - 1).square().mean()

def build():
    net = Net()
    optimiser = torch.optim.AdamW(net.parameters(), 0.01)

    def step(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = net(x)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step, (torch.randn(16, 8),)
"""


@pytest.mark.gpu
def test_inductors_steps_with_dropout_are_right_on_a_gpu_until_the_fault(project):
    project.write("net.py", LOSES_AN_UPDATE)
    (row,) = project.rows("run", "net.py", "--paths", "inductor", "--steps", 6).values()
    assert (row["device"], row["steps_compared"]) == ("cuda", 6), row["reason"]
    assert (row["first_bad_step"], row["first_bad_value"]) == (5, "self.net.count"), row["reason"]
