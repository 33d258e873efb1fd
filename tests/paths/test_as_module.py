"""A compiled path stands in for the user's module."""

import copy
import dataclasses
import sys
import time

import psutil
import pytest
import torch
from torch import nn

from crosspath.base.errors import Unsupported
from crosspath.paths.standalone.cores import with_the_cores
from crosspath.paths.standalone.threads import threads


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    rest: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.width = nn.Linear(4, 4), 4
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, seen, scale=2.0):
        self.total += x.sum(0)
        seen += 1
        return Scores(self.proj(x) * scale + self.total, {"sum": (x.sum(), None), "name": "net"})


@pytest.mark.parametrize("path", ["eager", "inductor", "onnx", "xla"])
@torch.no_grad()
def test_it_returns_the_modules_own_outputs_and_carries_its_effects(in_process, path):
    net = Net().eval()
    plain = copy.deepcopy(net)
    _, compiled = in_process(path, net, torch.randn(3, 4), torch.zeros(2), scale=2.0)
    compiled.reset()
    fast, seen, answers = compiled.as_module(), torch.zeros(2), []
    for x in torch.randn(3, 3, 4):
        answers.append((fast(scale=2.0, seen=seen, x=x), plain(x, torch.zeros(2))))
    for got, expected in answers:  # afterwards, so that a buffer which is used again shows
        assert type(got) is Scores and got.rest["name"] == "net" and got.rest["sum"][1] is None
        torch.testing.assert_close(got.logits, expected.logits)
        torch.testing.assert_close(got.rest["sum"][0], expected.rest["sum"][0])
    assert seen.tolist() == [3, 3] and fast.width == 4 and not fast.training


@torch.no_grad()
def test_one_graph_refuses_what_it_was_not_exported_for(in_process):
    x, seen = torch.randn(3, 4), torch.zeros(2)
    fast = in_process("onnx", Net().eval(), x, seen, scale=2.0)[1].as_module()
    for given, said in [
        ({"x": x, "seen": seen, "scale": 3.0}, "baked in scale=2.0"),
        ({"x": x, "seen": seen}, "exactly these arguments"),
        ({"x": x[:2], "seen": seen, "scale": 2.0}, r"x.shape\[0\] = 3"),
    ]:
        with pytest.raises(Unsupported, match=said):
            fast(**given)


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP ends its paused threads")
def test_torchs_threads_are_stopped_for_a_long_call_and_start_again():
    def running():
        time.sleep(0.05)
        return {thread.id for thread in psutil.Process().threads()}

    seen, call = [], with_the_cores(running)
    with threads(2):
        for _ in range(2):
            assert torch.ones(10**6).sum() == 10**6
            seen.append(call())
        assert seen[0] - seen[1] and torch.ones(10**6).sum() == 10**6
