"""What --ranks refuses, and how XLA's collectives are read."""

import sys

import pytest
import torch

import crosspath
from crosspath.base.errors import CrosspathError
from crosspath.capture.kernels.hlo_kernels import exchanges_in
from crosspath.capture.kernels.hlo_text import parse
from crosspath.engine.options import read_options
from crosspath.engine.path_registry import known_paths
from crosspath.models import llama, llama_tp
from crosspath.runtime.requests import Build, MakeReference
from crosspath.verify.devices import check_gpu
from crosspath.worker import builder
from crosspath.worker.builder import BuiltModel
from crosspath.worker.context import WorkerContext

TWO_LAYERS = """
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward({given})

def build():
    return Net(nn.Linear(4, 6), nn.Linear(6, 4)).eval(), (torch.randn(2, 3, 4),)

def sharding(module):
    return {plan}
"""
GOOD = {"columns": ["0"], "rows": ["1"]}


@pytest.fixture
def plan_for(project, monkeypatch):
    """Builds in this process, and undoes what a worker may leave behind."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def build(plan, given="x", ranks=2):
        project.write("split_net.py", TWO_LAYERS.format(plan=plan, given=given))
        settings = read_options({"ranks": ranks, "device": "cpu"})
        case = settings.case(*settings.specs("split_net.py"), known_paths()["eager"], "cpu")
        context = WorkerContext(case, lambda stage: None)
        builder.build(context, Build(snapshot=project.root / "snapshot"))
        return builder.make_reference(
            context.get(BuiltModel), MakeReference("cpu", project.root / "reference")
        )

    with torch.no_grad():
        yield build
    sys.modules.pop("split_net", None)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (None, "has no plan for --ranks"),
        ({"0": "columns"}, "did not return a plan"),
        (GOOD | {"colums": []}, "Did you mean 'columns'"),
        ({"columns": ["0"]}, "needs both columns and rows"),
        (GOOD | {"columns": ["up"]}, "lists 'up' under columns, and the model has no such"),
        (GOOD | {"columns": ["*"]}, "splits 1 in two ways"),
        (GOOD | {"counts": ["heads"]}, "no such whole-number attribute"),
        ("1 / 0", "sharding.module. raised ZeroDivisionError"),
    ],
)
def test_a_bad_plan_is_refused(plan_for, plan, message):
    with pytest.raises(CrosspathError, match=message):
        plan_for(plan)


def test_a_width_that_the_ranks_do_not_divide_is_refused(plan_for):
    with pytest.raises(CrosspathError, match=r"4 ranks do not divide 0\.out_features, which is 6"):
        plan_for(GOOD, ranks=4)


def test_a_model_that_changes_its_inputs_is_refused(plan_for):
    with pytest.raises(CrosspathError, match="changes its inputs in place"):
        plan_for(GOOD, given="x.mul_(2)")


def test_one_rank_needs_no_plan(plan_for):
    assert plan_for(None, ranks=1).model.sharding is None


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("run", {"ranks": 0}, "--ranks is 0"),
        ("run", {"train": True}, "does not go with --train"),
        ("run", {"quantize": "int8"}, "does not go with --quantize"),
        ("run", {"locate": True}, "does not go with --locate"),
        ("run", {"params": {"sequence_parallel": "yes"}}, "Give true or false"),
        ("kernels", {"target": "sm_90"}, "does not go with --target"),
        ("breaks", {}, "does not go with breaks"),
        ("shapes", {}, "does not go with shapes"),
        ("check", {}, "does not go with check"),
    ],
)
def test_what_cannot_be_split_is_refused(project, command, options, message):
    with pytest.raises(CrosspathError, match=message):
        getattr(crosspath, command)("llama-tp", **{"ranks": 2} | options)


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    check_gpu("cuda", 2)
    with pytest.raises(CrosspathError, match="needs 2 GPUs from cuda:1 on, and torch sees 1"):
        check_gpu("cuda:1", 2)


def test_unsplit_the_block_is_the_llama_layer():
    outputs = []
    for block in (llama, llama_tp):
        torch.manual_seed(0)
        layer, args = block.build(dim=64, seq=4)
        outputs.append(layer(*args))
    assert torch.equal(*outputs)


def test_a_collective_that_xla_starts_and_later_waits_for_counts_once():
    entry = parse("""
ENTRY %main (x: f32[4]) -> f32[8] {
  %x = f32[4]{0} parameter(0)
  %a = f32[4]{0} all-reduce-start(%x), channel_id=1
  %b = f32[4]{0} all-reduce-done(%a)
  %c = (f32[4]{0}, f32[8]{0}) all-gather-start(%b), dimensions={0}
  ROOT %d = f32[8]{0} all-gather-done(%c)
}""")
    found = [exchange for step in entry.instructions for exchange in exchanges_in(step)]
    assert found == [("all-reduce", 16), ("all-gather", 32)]
