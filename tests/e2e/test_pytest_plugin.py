import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

SUITE = """
import pytest

class Net(nn.Module):
    def forward(self, x):
        {line}
        return x.sin()

@pytest.mark.parametrize("size", [2, 3])
def test_net(crosspath, size):
    crosspath.assert_matches_baseline(Net().eval(), (torch.ones(size),))
"""


class Sine(nn.Module):
    def forward(self, x, trim=False):
        return x[: x.argmax().item()].sin() if trim else x.sin()


def run_pytest(project, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=project.root, capture_output=True, text=True)


def test_one_flag_updates_under_xdist_and_changes_then_show(project):
    project.write("checks/test_net.py", SUITE.format(line="print(x.cos())"))
    assert (
        run_pytest(project, "-n2", "--crosspath-update", "--import-mode=importlib").returncode == 0
    )
    tests = json.loads((project.root / "crosspath-baseline.json").read_text())["tests"]
    assert list(tests) == [f"checks/test_net.py::test_net[{size}]" for size in (2, 3)]
    # The break is mended at one size, and another takes its place at the other.
    project.write("checks/test_net.py", SUITE.format(line="if len(x) > 2: x = x + x.sum().item()"))
    done, line = run_pytest(project), project.line_of("checks/test_net.py", "item")
    assert "1 failed, 1 passed" in done.stdout
    assert "fixed: the graph break in Net.forward" in done.stdout
    assert f"checks/test_net.py:{line}: new graph break" in done.stdout


def test_a_suite_that_does_not_use_it_imports_no_torch(project):
    source = """
        import sys
        def test_it():
            assert "crosspath.pytest_plugin" in sys.modules and "torch" not in sys.modules
        """
    project.write("test_plain.py", source, prelude="")
    assert run_pytest(project).returncode == 0


def test_breaks_fail_and_dynamo_is_left_as_it_was(crosspath):
    module, x, compiles = Sine().eval(), torch.arange(3.0), []
    compiled = torch.compile(module, backend=lambda graph, _: compiles.append(1) or graph)
    compiled(x)
    before = repr(counters)
    with pytest.raises(AssertionError, match=r"test_pytest_plugin.py:\d+: return x\[: x.argmax"):
        crosspath.assert_no_breaks(module, (x,), {"trim": True})
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        crosspath.assert_no_breaks(module, (x,), {"trim": True})
    compiled(x)
    assert (compiles, repr(counters)) == ([1], before)


def test_recompiles_fail_with_their_guard(crosspath):
    calls = [(torch.ones(size),) for size in (2, 3, 4)]
    with pytest.raises(AssertionError, match=r"(?s)1 recompile.*size mismatch"):
        crosspath.assert_no_recompiles(Sine().eval(), calls)
    crosspath.assert_no_recompiles(Sine().eval(), calls, compile_options={"dynamic": True})


def test_a_path_that_is_not_ok_fails_agreement(crosspath):
    assert crosspath.assert_paths_agree(Sine().eval(), torch.ones(3), paths="eager").passed
    with pytest.raises(AssertionError, match="eager: unverified"):
        crosspath.assert_paths_agree(nn.RReLU(), -torch.ones(99), paths="eager")


class BreaksInTraining(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y * y.sum().item() if self.training else y


def test_the_assertions_follow_train(crosspath):
    module, x = BreaksInTraining(2, 2).eval(), torch.ones(2)
    with pytest.raises(AssertionError, match="breaks the graph"):
        crosspath.assert_no_breaks(module, x, train=True)
