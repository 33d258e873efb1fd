"""What `breaks` advises for a library's model holds when it is pasted, and `check` agrees."""

import json
import textwrap

import pytest

import crosspath
from crosspath.reports.document import Code
from crosspath.reports.pages.advice import advice

LIBRARY = """
from types import SimpleNamespace

class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.proj = nn.Linear(size, size + 1)

    def forward(self, x):
        return self.proj(x).tanh()

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(layerdrop=0.1, rescale=True)
        self.check_inputs = True
        self.first, self.second = Block(4), Block(5)

    def forward(self, x):
        if self.check_inputs and x.isnan().any():
            raise ValueError
        x = self.second(self.first(x))
        skip = False
        if self.training and self.config.layerdrop > 0:
            skip = torch.rand([]) < self.config.layerdrop
        if not skip:
            x = x + 1
        if self.config.rescale:
            x = x / 2 if x.max() > 0 else x
        return x.sin()

class Scorer(nn.Module):
    def forward(self, x, labels=None):
        loss = None
        for _ in range(3):
            x = x.sin()
            if labels is not None:
                loss = x[labels > 0].sum() if labels.max() > 0 else None
        return {"scores": x, "loss": loss}
"""
MODEL = """
import sys
sys.path.insert(0, {packages!r})
from layered import Encoder, Scorer

def scorer():
    return Scorer(), (torch.ones(3), torch.ones(3))

def build():
    model = Encoder().train()
{pasted}
    return model, (torch.ones(3, 4),)
"""
PARTS = "model.first.compile(); model.second.compile()"


def write(project, name, pasted=""):
    project.write("site-packages/layered.py", LIBRARY)
    packages = str(project.root / "site-packages")
    project.write(name, MODEL.format(packages=packages, pasted=textwrap.indent(pasted, "    ")))


@pytest.fixture(scope="module")
def run(module_project):
    write(module_project, "net.py")
    return crosspath.breaks(str(module_project.root / "net.py"), device="cpu", progress=False)


def test_each_break_in_a_library_says_what_guards_it(run):
    guards = {
        found.source: [each.name for each in found.conditions] for found in run.results[0].breaks
    }
    assert guards == {
        "if self.check_inputs and x.isnan().any():": ["self.check_inputs"],
        "if not skip:": ["torch.rand", "self.training", "self.config.layerdrop"],
        "x = x / 2 if x.max() > 0 else x": ["self.config.rescale"],
    }


def test_what_won_comes_first_and_what_lost_is_not_given(run):
    (row,) = run.results
    assert [block.text for block in advice(row) if isinstance(block, Code)] == [
        "model.check_inputs = False\nmodel.config.layerdrop = 0.0  # changes training",
        "model.check_inputs = False",
    ]
    lost = {trial.settings[-1].split()[0]: trial.lost for trial in row.settings_tried if trial.lost}
    assert lost == {"for": "more-recompiles", "model.config.rescale": "changes-outputs"}
    page = str(run)
    assert page.index("Fix 1") < page.index("where") and "get_submodule" not in page


def test_leaving_out_an_argument_says_what_is_lost_and_counts_its_ops_as_eager(project):
    write(project, "net.py")
    run = crosspath.breaks("net.py:scorer", device="cpu", progress=False)
    (row,) = run.results
    (trial,) = (trial for trial in row.settings_tried if trial.is_advised)
    assert (trial.settings, trial.breaks_left, trial.ops) == (["labels=None"], [], row.ops)
    assert trial.ops_outside_graphs == row.ops - 3
    assert "compute output['loss'] outside the model" in " ".join(str(run).split())


def test_the_pasted_fix_leaves_what_was_promised_and_compiled_parts_are_respected(run, project):
    (row,) = run.results
    write(project, "fixed.py", next(b.text for b in advice(row) if isinstance(b, Code)))
    write(project, "parts.py", PARTS)
    options = {"device": "cpu", "no_retrace": True, "progress": False}
    fixed, parts = crosspath.breaks(["fixed.py", "parts.py"], **options).results
    assert [found.source for found in fixed.breaks] == ["x = x / 2 if x.max() > 0 else x"]
    assert fixed.uncompiled_share < row.uncompiled_share
    assert (parts.breaks, parts.graphs) == ([], 2) and parts.notice("compiled-parts")
    assert parts.recompiles[0].modules == ("first (Block)", "second (Block)")


def test_the_gate_respects_compiled_parts_unless_its_baseline_is_from_before_it_did(project):
    write(project, "net.py")
    assert len(crosspath.check("net.py", update=True).results[0].breaks) == 3
    write(project, "net.py", PARTS)
    (row,) = crosspath.check("net.py").results
    assert [change.kind for change in row.changes].count("fixed-break") == 3
    file = project.root / "crosspath-baseline.json"
    stored = json.loads(file.read_text())
    del stored["models"]["net.py"]["as_built"]
    file.write_text(json.dumps(stored))
    (row,) = crosspath.check("net.py").results
    assert row.passed and not row.changes
