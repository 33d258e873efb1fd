import itertools
import re

import pytest
import torch
from torch import nn

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.models.workload.snapshot import save_snapshot
from crosspath.models.workload.workload import Effects, Inputs, Workload
from crosspath.paths.contract import Target
from crosspath.verify.judge import Tolerance, judge, overall
from crosspath.verify.oracle import Oracle


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.register_buffer("ring", torch.arange(4.0))
        self.norm = nn.BatchNorm1d(4)
        self.table, self.steps, self.body = None, 0, forward

    def forward(self, x):
        return self.body(self, x)


def reference_of(tmp_path, forward, x=None, dtype="float32"):
    torch.manual_seed(0)
    workload = Workload(Net(forward), Inputs((torch.randn(3, 4) if x is None else x,)))
    save_snapshot(workload, tmp_path / "snapshot.pt")
    with torch.no_grad():
        return Oracle(
            workload, tmp_path / "snapshot.pt", Target(torch.device("cpu"), dtype)
        ).reference()


def test_the_truth_is_float64_from_the_values_as_rounded(tmp_path):
    x = torch.randn(3, 4).bfloat16()
    reference = reference_of(tmp_path, lambda _, x: x.exp(), x, "bfloat16")
    assert reference.name == "float64" and reference.effects == Effects()
    assert reference.expected(2).truth["output"].equal(x.double().exp())


def test_a_reference_other_than_float64_is_named(tmp_path):
    reference = reference_of(tmp_path, lambda _, x: x @ torch.ones(4, 4, dtype=torch.float32))
    assert reference.name.startswith("eager in float32 (float64 could not run: RuntimeError")


def test_a_row_says_when_its_check_is_weaker_than_float64(tmp_path):
    empty = reference_of(tmp_path, lambda _, x: x[x > 99])
    assert empty.notices() == [notice("empty-outputs")]
    reshaped = reference_of(tmp_path, lambda _, x: x[x + 1e-10 == x], torch.arange(3.0))
    assert reshaped.notices()[0] == notice("shape-by-rounding", output="output")


def test_state_is_found_however_it_is_written(tmp_path):
    def forward(self, x):
        self.ring = self.ring.roll(1)
        self.steps += 1
        if self.table is None:
            self.table = torch.ones(4)
        return self.norm(x.add_(1))

    state = ("norm.num_batches_tracked", "norm.running_mean", "norm.running_var", "ring")
    assert reference_of(tmp_path, forward).effects == Effects((0,), state, ("steps",), True)


@pytest.mark.parametrize(
    "size, draws, is_random", [(2e-3, False, False), (2e-3, True, True), (5e-2, False, True)]
)
def test_a_second_run_that_only_rounds_otherwise_is_not_random(tmp_path, size, draws, is_random):
    runs = itertools.count()

    def forward(_, x):
        seed = int(torch.randint(999, ())) if draws else next(runs)
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
        return x if x.dtype == torch.float64 else (x * (1 + size * noise)).half()

    reference = reference_of(tmp_path, forward, torch.randn(256).half(), "float16")
    assert bool(reference.expected(1).random) == is_random


def test_a_run_that_lacks_memory_does_not_make_a_model_random(tmp_path):
    runs = itertools.count()

    def forward(_, x):
        if next(runs) == 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    with pytest.raises(CrosspathError, match="out of memory in one of two runs"):
        reference_of(tmp_path, forward)


def test_only_the_random_output_is_excused(tmp_path):
    reference = reference_of(tmp_path, lambda _, x: (x.sin(), torch.rand(()) < 0.5))
    assert reference.expected(1).random == {"output[1]"}


def test_only_a_near_tie_is_marked_as_one(tmp_path):
    x = torch.tensor([[1.0, 1.0 + 2e-7, 0, 0], [1.0, 1.1, 0, 0]])
    reference = reference_of(tmp_path, lambda _, x: x.argmax(-1), x)
    assert reference.expected(1).near_ties["output"].tolist() == [True, False]


def status_of(reference, output):
    return overall(judge({"output": output}, reference.expected(1), Tolerance("float32"), 1))[0]


def test_a_near_tie_inside_the_model_is_unverified_and_another_error_is_not(tmp_path):
    table, x = torch.eye(4), torch.tensor([[1.0, 1.0 + 2e-7, 0, 0], [1.0, 1.1, 0, 0]])
    reference = reference_of(tmp_path, lambda _, x: table.to(x.dtype)[x.argmax(-1)], x)
    assert [status_of(reference, table[picks]) for picks in ([1, 1], [0, 1], [1, 0])] == [
        "ok",
        "unverified",
        "wrong",
    ]


@pytest.mark.parametrize("stable, swapped", [(False, "unverified"), (True, "wrong")])
def test_equal_keys_may_come_in_any_order_unless_the_sort_is_stable(tmp_path, stable, swapped):
    reference = reference_of(
        tmp_path, lambda _, x: x.argsort(stable=stable) / 2, torch.tensor([7, 3, 7])
    )
    assert status_of(reference, torch.tensor([1, 2, 0]) / 2) == swapped
    assert status_of(reference, torch.tensor([0, 1, 2]) / 2) == "wrong"


def test_eagers_own_overflow_is_noticed(tmp_path):
    reference = reference_of(tmp_path, lambda _, x: (x * x).sqrt(), torch.full((3,), 1e30))
    assert reference.notices() == [notice("eager-overflows", output="output")]
    assert status_of(reference, reference.expected(1).eager["output"]) == "wrong"


def test_only_an_error_about_values_is_something_to_compare_with(tmp_path):
    picks = lambda self, index: self.ring.index_select(0, index)  # noqa: E731
    assert "IndexError" in reference_of(tmp_path, picks, torch.tensor([-1])).expected(1).raises
    with pytest.raises(IndexError, match="vector"):
        reference_of(tmp_path, picks, torch.zeros(2, 2, dtype=torch.int64))


def test_a_change_of_an_inputs_shape_is_found_with_its_line(tmp_path):
    effects = reference_of(tmp_path, lambda _, x: x.contiguous().unsqueeze_(1) * 2).effects
    assert re.search(r"test_reference.py:\d+ changes the shape of the input x", effects.reshapes)
