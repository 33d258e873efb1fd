"""A break or recompile that only follows from another is folded under it, and no other is."""

import sys
from traceback import FrameSummary
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from crosspath.capture.breaks.recompiles import explain, wording_for
from crosspath.records.breaks import with_echoes
from crosspath.reports.pages.breaks import count_recompiles, recompiles
from tests.capture.test_fixes import X, compiled, rows, seen, traced

pytestmark = pytest.mark.filterwarnings("ignore")


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        print(end="")


def builds_a_module(x):
    Scale()
    return x.sin()


def test_a_line_that_breaks_only_when_its_function_is_traced_alone_follows():
    ((cause, echoes),) = with_echoes(traced(builds_a_module).breaks())
    assert cause.source == 'print(end="")' and cause.caused_by is None
    assert [(echo.source, echo.caused_by) for echo in echoes] == [
        ("super().__init__()", cause.location)
    ]


def skipped_after_a_comprehension(x):
    sizes = {name: len(name) for name in ("a", "bc")}
    for _ in range(2):
        print(end="")
    return x * sizes["bc"]


def test_a_comprehension_in_a_skipped_function_is_no_cause():
    ((cause, _),) = with_echoes(traced(skipped_after_a_comprehension).breaks())
    assert cause.kind == "print-or-log"


def halved(x, by):
    return x / 2 if by > 0 else x


def breaks_twice(x):
    x = halved(x, 1)
    for _ in range(2):
        print(end="")
    return halved(x, x.sum())


def test_a_break_that_would_stay_without_the_first_is_its_own_cause():
    found = traced(breaks_twice).breaks()
    assert len(found) == 2 and not any(each.caused_by for each in found)


def in_three_graphs(x, scale=2):
    x = x.sin()
    print(end="")
    x = x.repeat(2, 1)
    print(end="")
    return x.cos() * scale


def test_one_new_size_is_one_cause_and_another_change_is_another():
    def program():
        function = compiled(in_three_graphs)
        function(*rows(5))
        function(*rows(8), 3)
        function(torch.ones(8, 6), 3)

    every = seen(program).explained_recompiles()
    assert [again.follows for again in every] == [None, "0/1", "0/1", None, "0/2", "0/2"]
    assert count_recompiles(every) == "6 recompiles (from 2 causes)"
    (table,) = recompiles(every)
    assert table.header[1] == "6 recompiles: shape" and len(table.rows) == 5


def logged(forward):
    def wrapper(self, x):
        return forward(self, x)

    return wrapper


class Widen(nn.Module):
    @logged
    def forward(self, x):
        return x.repeat(1, 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Widen(), Widen()

    def forward(self, x):
        return self.second(self.first(x))


def test_modules_that_share_a_wrapper_are_named_and_compiling_their_holder_cures_it():
    model = Model()

    def program():
        for part in model.children():
            part.compile(backend="eager", dynamic=False)
        model(X)
        model(X.double())

    shared, changed, _ = seen(program).explained_recompiles()
    assert (shared.kind, shared.modules) == (
        "different-modules",
        ("first (Widen)", "second (Widen)"),
    )
    # Against its own graph, and not against the other module's, whose size differs too.
    assert changed.kind == "tensor-type" and not changed.modules
    assert not seen(lambda: compiled(Model())(X)).explained_recompiles()


@pytest.mark.parametrize(
    "file, backend, said",
    [
        (
            "transformers/trainer.py",
            "INDUCTOR",
            "TrainingArguments), or set ACCELERATE_DYNAMO_USE_",
        ),
        ("transformers/trainer.py", "NO", "TrainingArguments), or pass dynamic=True to torch."),
        ("loop.py", "INDUCTOR", "DataLoader), or give Accelerator dynamo_plugin="),
        (
            "lightning/pytorch/trainer/trainer.py",
            "NO",
            "or hand Lightning's Trainer torch.compile(",
        ),
    ],
)
def test_a_fix_is_spelled_as_the_calling_framework_spells_it(monkeypatch, file, backend, said):
    state = SimpleNamespace(_shared_state={"dynamo_plugin": SimpleNamespace(backend=backend)})
    monkeypatch.setitem(sys.modules, "accelerate.state", SimpleNamespace(AcceleratorState=state))
    wording = wording_for([FrameSummary(f"/site-packages/{file}", 1, "train")])
    assert said in explain("tensor 'x' size mismatch at index 0. expected 4, actual 2", wording).fix
