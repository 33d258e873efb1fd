"""What holds a call's memory, and `tune --max-memory`."""

import pytest
import torch
from torch import nn

import crosspath
from crosspath.capture.kernels.op_profiler import OpProfiler
from crosspath.models.workload.training import with_gradients

KEEPS = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Layer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 1024, False), nn.Sigmoid(), nn.Linear(1024, 2, False))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            if torch.compiler.is_compiling() or not self.saves:
                x = x + layer(x)
            else:
                x = x + checkpoint(layer, x, use_reentrant=False)
        return x

def build(saves=True, rows=1024):
    net = Net()
    net.saves = saves
    return net, (torch.randn(rows, 2),)
"""
ACTIVATION = 1024 * 1024 * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_run_names_the_line_that_keeps_what_eager_computes_again(project, device):
    project.write("keeps.py", KEEPS)
    flags = ("--train", "--paths", "eager,inductor", "--device", device, "--out", "run")
    done = project.cli("run", "keeps.py", *flags)
    eager, inductor = crosspath.load("run").results
    top = inductor.peak_holders[0]
    assert (top.file, top.line) == ("keeps.py", project.line_of("keeps.py", "x + layer(x)"))
    assert 7 * ACTIVATION <= top.saved_bytes <= top.bytes
    assert sum(holder.saved_bytes for holder in eager.peak_holders) < ACTIVATION
    held = sum(holder.bytes for holder in inductor.peak_holders)
    assert held <= inductor.peak_memory_bytes
    if device == "cpu":  # a GPU's peak holds cuBLAS's workspace, which is larger than this model
        assert "well above eager's" in done.stdout and "saved for backward" in done.stdout
        assert held > 0.9 * inductor.peak_memory_bytes and inductor.compiler_memory_bytes > 0
    assert "keeps.py:" in crosspath.report("run", format="html").partition('id="memory"')[2]


class Temporaries(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1000))
        self.register_buffer("count", torch.zeros(50_000))

    def forward(self, x):
        self.count.add_(1)
        kept = (x * self.weight).exp()
        wide = kept.detach().expand(10, -1).contiguous()
        return kept.sum() + wide.sum()


def test_the_holders_are_what_the_call_made_and_has_not_freed():
    net, x = Temporaries(), torch.ones(1000)

    def call():
        return with_gradients(lambda: net(x), {"weight": net.weight})

    largest, second, *rest = OpProfiler(net).findings(call, on_gpu=False).holders
    assert (largest.bytes, largest.saved_bytes, largest.line - second.line) == (40_000, 0, 1)
    assert (second.bytes, second.saved_bytes, second.tensors) == (4000, 4000, 1)
    assert sum(holder.bytes for holder in rest) < 100


def test_tune_recomputes_to_fit_and_its_lines_do_so_too(project):
    project.write("keeps.py", KEEPS)
    given = {"train": True, "params": {"saves": False, "rows": 32}, "paths": "eager", "budget": 600}
    run = crosspath.tune("keeps.py", max_memory=0.001, threads=1, **given)
    rows = {row.path: row for row in run.results}
    assert rows["eager"].fits is False and rows["inductor"].fits is False
    winner = rows["eager+checkpoint"]
    assert winner.chosen and winner.peak_memory_bytes + winner.model_bytes <= 1e6
    assert "too large" in crosspath.report(run)

    names = {}
    exec(KEEPS, names)
    model, args = names["build"](saves=False)
    exec(winner.snippet, names := {"model": model, "args": args, "kwargs": {}})
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda x: x):
        assert names["fast"](*args).requires_grad
    assert 0 < sum(saved) < ACTIVATION


def test_a_limit_that_is_no_amount_is_refused():
    with pytest.raises(crosspath.CrosspathError, match="--max-memory is -1"):
        crosspath.tune("mlp", max_memory=-1)
