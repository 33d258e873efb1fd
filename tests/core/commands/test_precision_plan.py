"""The line at which an overflow or an error enters, and the modules to keep in float32."""

import torch

import crosspath
from crosspath.verify.error_entry import NarrowCall, WideCall

NET = """
import torch
from torch import nn

class Offset(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.ones(16)), offset

    def forward(self, x):
        x = x * self.gain + self.offset
        return x - x.mean(-1, keepdim=True)

class Block(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.up, self.centre = nn.Linear(16, 16), Offset(offset)

    def forward(self, x):
        return x + self.centre(self.up(x))

def build(offset=50.0):
    return nn.Sequential(Block(0.0), Block(offset), Block(0.0)).eval(), (torch.randn(32, 16),)
"""


def source_of(location):
    return location.module, location.source


def test_run_names_the_line_at_which_the_model_overflows(project):
    project.write("net.py", NET)
    flags = ("--dtype", "float16", "--set", "offset=70000.0", "--paths", "eager", "--out", "run")
    assert "float16 ends at 65504" in " ".join(project.cli("run", "net.py", *flags).stdout.split())
    (row,) = crosspath.load("run").results
    assert source_of(row.location) == ("1.centre", "x = x * self.gain + self.offset")


class Clamps(torch.nn.Module):
    def forward(self, x):
        scores = (x + torch.finfo(x.dtype).min * (x < 0).to(x.dtype)).softmax(-1)
        large = x * 100
        if x.dtype == torch.float16:
            large = large.clamp(-6e4, 6e4)
        return large / 2 + scores


def test_one_clamped_overflow_among_many_values_is_found_and_a_mask_is_none():
    net, x = Clamps(), torch.randn(1000, 200, generator=torch.Generator().manual_seed(0))
    x[123, 45] = 2000
    with WideCall(net) as wide:
        net(x)
    with NarrowCall(net, wide) as narrow:
        output = net(x.half())
    found = narrow.entry([output])
    assert output.isfinite().all() and found.source == "large = x * 100"
    assert "mul reaches 2e+05" in found.detail


def test_tune_keeps_only_the_module_that_cancels_in_float32(project, monkeypatch):
    project.write("net.py", NET)
    # What is worth a try would otherwise depend on how fast this machine is.
    monkeypatch.setattr(
        "crosspath.commands.tune.planner.Planner._hoped_ms",
        lambda _, ms, knob: 0 if knob.name in ("bfloat16", "mixed-bfloat16") else 1e9,
    )
    run = crosspath.tune("net.py", allow_error=0.02, paths="eager", budget=600, threads=1)
    rows = {row.path: row for row in run.results}
    plain, mixed = rows["eager+bfloat16"], rows["eager+mixed-bfloat16"]
    assert plain.status == "imprecise"
    assert source_of(plain.location) == ("1.centre", "return x - x.mean(-1, keepdim=True)")
    assert mixed.status == "ok" and mixed.error < 0.02
    assert (mixed.kept_in_float32, mixed.float32_share) == (["1.centre"], 1 / 54)

    exec(NET, names := {})
    model, args = names["build"]()
    right = model(*args)
    exec(mixed.snippet, names := {"model": model, "args": args, "kwargs": {}})
    assert (names["fast"](*args) - right).norm() < 0.02 * right.norm()
    wide = [name for name, weight in model.named_parameters() if weight.dtype == torch.float32]
    assert wide == ["1.centre.gain"]
