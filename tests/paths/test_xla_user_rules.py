"""A model's own JAX rule for its own op."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from crosspath.base.errors import PathError
from crosspath.paths.contract import Unsupported
from crosspath.paths.xla import jax_rule
from crosspath.paths.xla.user_rules import USER_RULES

PAGE = Path(__file__).parents[2] / "docs" / "contributing.md"
EXAMPLE = re.search(r"```python\n([^`]*@jax_rule[^`]*)```", PAGE.read_text())[1]


@torch.library.custom_op("crosspath_rules::both", mutates_args=())
def both(x: torch.Tensor, gain: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x * gain, x.sum(0)


both.register_fake(lambda x, gain: (torch.empty_like(x), x.new_empty(x.shape[1:])))


@torch.library.custom_op("crosspath_rules::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


class Both(nn.Module):
    def forward(self, x):
        return both(x, 1.5)


@pytest.fixture(autouse=True)
def rules_are_forgotten():
    yield
    USER_RULES.clear()


def test_a_rule_in_the_models_file_makes_xla_ok(project):
    project.write("net.py", EXAMPLE, prelude="")
    row = project.rows("run", "net.py", "--paths", "xla", "--device", "cpu")["xla"]
    assert row["status"] == "ok"
    assert "uses your JAX rule for mine.soft_clip.default" in row["notes"]


def test_registering_a_rule_does_not_import_jax():
    script = f"{EXAMPLE}\nimport sys\nprint('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_custom_op_without_a_rule_points_to_the_decorator(in_process):
    with pytest.raises(Unsupported, match=r'crosspath.paths.xla.jax_rule\("crosspath_rules::both"'):
        in_process("xla", Both(), torch.ones(2, 3))


@pytest.mark.parametrize(
    "op",
    ["crosspath_rules::both", torch.ops.crosspath_rules.both.default],
    ids=["name", "overload"],
)
def test_a_rule_gets_plain_arguments_and_may_return_several_arrays(in_process, op):
    jax_rule(op)(lambda x, gain: (x * gain, x.sum(0)))
    assert in_process("xla", Both(), torch.randn(2, 3))[0] == ("ok", None)


def test_a_rule_for_an_op_that_export_would_decompose_is_used_and_judged(in_process):
    jax_rule("aten::mish")(lambda x: x)
    assert in_process("xla", nn.Mish(), torch.randn(8))[0][0] == "wrong"


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x, gain: (x, x), "where torch has"), (lambda x, gain: x, "sequence of 2 results")],
)
def test_a_faulty_rule_is_charged_to_its_author(in_process, function, message):
    jax_rule(both)(function)
    with pytest.raises(PathError, match=f"your JAX rule for crosspath_rules.both.*{message}"):
        in_process("xla", Both(), torch.ones(2, 3))


def test_an_op_that_writes_to_its_input_is_refused_by_name(in_process):
    class Doubling(nn.Module):
        def forward(self, x):
            double_(y := x + 1)
            return y

    with pytest.raises(Unsupported, match=r"writes to an input: crosspath_rules.double_"):
        in_process("xla", Doubling(), torch.ones(3))


def test_the_decorator_refuses_what_is_not_an_op():
    with pytest.raises(ValueError, match="torch has no op 'crosspath_rules::bothh'"):
        jax_rule("crosspath_rules::bothh")
    with pytest.raises(TypeError, match="takes a custom op or its name"):
        jax_rule(lambda x: x)
