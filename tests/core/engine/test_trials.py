"""Verdicts beyond the example. The faults are planted, since a compiler may fix its own."""

import pytest
import torch
from torch import nn

import crosspath
from crosspath.models.workload.workload import Effects, Inputs, Workload
from crosspath.verify.input_fuzzing import fuzzed_inputs
from crosspath.verify.near_ties import WatchingWrites

PLANTED = """
import os
from crosspath.paths.eager import TorchCallable

def prepare(workload, target):
    def call(x, index):
        {}
    return TorchCallable(workload, target, call)
"""
NET = """
class Net(nn.Module):
    def forward(self, x, index):
        return x.new_zeros(6, 64).index_add(0, index, x)

def build():
    return Net().eval(), (torch.randn(6, 64), torch.randperm(6))

def calls():
    x = torch.randn(6, 64)
    return [(x, torch.tensor([0, 1, 2, 3, 4, -1])), (x[:2], torch.arange(2))]
"""


def findings(row):
    return {trial.name: trial.status for trial in row.findings}


def test_faults_that_the_example_hides_are_found_and_cost_nothing_else(project):
    project.write("net.py", NET)
    env = project.plant_paths(
        sound=PLANTED.format("return workload.module(x, index)"),
        forgets=PLANTED.format("return x.new_zeros(6, 64).index_copy(0, index, x)"),
        wraps=PLANTED.format("return workload.module(x, index % 6)"),
        dies=PLANTED.format("return os.abort() if x.isnan().any() else workload.module(x, index)"),
        aliases=PLANTED.format(
            "return x.set_(workload.module(x, index).untyped_storage(), 0, x.shape)"
        ),
    )
    flags = ("--paths", "eager,forgets,wraps,dies,aliases,sound", "--device", "cpu", "--out", "o")
    done = project.cli("run", "net.py", *flags, "--stress", env=env)
    run = crosspath.load("o")
    eager, forgets, wraps, dies, aliases, sound = run.results
    assert [row.status for row in (eager, forgets, wraps, dies, sound)] == ["ok"] * 5, done.stdout
    assert findings(sound) == {} and len(sound.trials) == len(dies.trials) >= 12
    assert findings(forgets) == {"repeated indices": "wrong"}
    refused = ("item 1 of calls()", "a negative index", "an index out of range")
    assert findings(wraps) == dict.fromkeys(refused, "wrong")
    assert findings(dies) == {"NaN": "crashed"} and dies.latency_ms
    assert "shares memory with input x" in aliases.outputs[1].reason and aliases.status == "wrong"
    assert sound.notice("other-calls").figures == {"count": 1, "of": 2}
    assert [row.path for row in run.results if row.is_correct] == ["eager", "sound"]
    assert "forgets passes the example, but is wrong on repeated indices" in run.verdicts[0].text


def test_rounding_is_imprecise_and_a_fault_of_the_same_size_is_wrong(project):
    project.write("net.py", NET.partition("def calls")[0])
    exact = "workload.module(x, index)"
    env = project.plant_paths(
        # Adding and taking away a large number drops the low bits, as a half-precision sum does.
        coarse=PLANTED.format(f"return {exact} + 16 - 16"),
        mixes=PLANTED.format(f"return {exact} + 0.004 * x.flip(1)"),
        scales=PLANTED.format(f"return {exact} * (1.004 if x.dtype == torch.half else 1)"),
    )
    flags = ("--paths", "coarse,mixes,scales", "--dtype", "float16", "--device", "cpu")
    rows = project.rows("run", "net.py", *flags, env=env)
    assert [row["status"] for row in rows.values()] == ["imprecise", "wrong", "wrong"]
    assert "the same path is right in float32" in rows["coarse"]["reason"]
    assert all(0.002 < row["error"] < 0.008 for row in rows.values())


def test_a_call_that_eager_refuses_or_that_overlaps_costs_one_step_of_shapes(project):
    calls = """
        def calls():
            n = torch.arange(6)
            return [(n[:2] + 0, n[:2] + 0), (n[:2] + 0, n[:2] - 1), (n[:2], n[1:3])]
    """
    forward = (
        "def forward(self, x, index):\n    return x.add_(1) + self.total.index_select(0, index)"
    )
    project.model("net.py", forward, "torch.arange(2), torch.arange(2)", calls)
    eager, xla, _ = crosspath.shapes("net.py", paths="eager,xla", device="cpu").results
    assert [step.status for step in eager.steps] == ["ok"] * 3 and eager.steps[1].raised
    assert [step.status for step in xla.steps] == ["ok", "wrong", "unsupported"]
    assert "where eager raises" in xla.steps[1].reason and "overlap" in xla.steps[2].reason


class Three(nn.Module):
    def forward(self, x, ids, attention_mask): ...


@pytest.mark.parametrize("stress", [False, True])
def test_variants_keep_the_examples_form_and_plausible_ones_its_range(stress):
    example = Inputs(
        (torch.randn(8, 4).T, torch.randperm(9) + 3, torch.ones(2, 6, dtype=torch.int64))
    )
    made = dict(fuzzed_inputs(Workload(Three(), example), stress, seed=0))
    assert len(made) == 7
    for inputs in made.values():
        x, ids, mask = inputs.args
        forms = [[(t.shape, t.stride(), t.dtype) for t in i.args] for i in (inputs, example)]
        assert forms[0] == forms[1]
        assert stress or (
            x.isfinite().all() and 3 <= ids.min() <= ids.max() < 12 and mask[:, 0].all()
        )


def test_writing_one_place_twice_is_no_input_to_judge_by():
    x, twice = torch.zeros(3), torch.tensor([1, 1])
    with WatchingWrites():
        x[torch.tensor([0, 1])] = torch.ones(2)
        x[twice] = 1.0
        for write in (
            lambda v: x.scatter(0, twice, v),
            lambda v: x.index_copy(0, twice, v),
            lambda v: x.__setitem__(twice, v),
        ):
            with pytest.raises(ValueError, match="one place twice"):
                write(torch.arange(2.0))


def test_interleaved_inputs_do_not_overlap_and_shifted_ones_do():
    line = torch.zeros(8)
    workload = Workload(Three(), Inputs(()), effects=Effects(inputs=(0,)))
    assert workload.overlap(Inputs((line[::2], line[1::2]))) is None
    assert "x and ids overlap" in workload.overlap(Inputs((line[:5], line[4:])))
