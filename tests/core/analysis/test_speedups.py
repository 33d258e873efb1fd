"""Speed-ups, prices and the recommendation, on calls that sleep and so take a set time."""

import pytest

import crosspath

SLEEPS = """
import time

@torch.library.custom_op("test::wait", mutates_args=())
def wait(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.04)
    return x.clone()

wait.register_fake(torch.empty_like)

class Net(nn.Module):
    def forward(self, x):
        return wait(x)

def build(rows=3):
    return Net().eval(), (torch.rand(rows, 4),)
"""
PLANTED = """
import time
from crosspath.paths.eager import TorchCallable

def prepare(workload, target):
    return TorchCallable(workload, target, lambda x: time.sleep({}) or {})
"""


def test_the_fastest_path_that_is_right_is_recommended_with_its_ratio(project, quiet_machine):
    project.write("net.py", SLEEPS)
    env = project.plant_paths(
        twice=PLANTED.format(0.02, "x.clone()"), hasty=PLANTED.format(0.01, "x.abs()")
    )
    flags = ("--paths", "eager,twice,hasty", "--device", "cpu", "--out", "o")
    done = project.cli("run", "net.py", *flags, env=env)
    run = crosspath.load("o")
    _, twice, hasty = run.results
    assert twice.versus_eager == "faster" and twice.speedup.low > 1
    assert hasty.findings and hasty.latency_ms.median < twice.latency_ms.median
    assert run.verdicts[0].use == "twice" and "Use twice" in done.stdout


def test_each_strategy_is_priced_against_static_kernels(project, quiet_machine):
    project.write("net.py", SLEEPS)
    paths = "inductor:static,inductor:dynamic"
    static, dynamic = crosspath.shapes("net.py", {"rows": [3]}, paths=paths, device="cpu").results
    assert static.price is None and dynamic.price == pytest.approx(
        dynamic.steps[0].latency_ms.median / static.steps[0].latency_ms.median
    )
