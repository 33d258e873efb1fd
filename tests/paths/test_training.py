import pytest
import torch
from torch import nn

from crosspath.paths.contract import Unsupported


class Tangled(nn.Module):
    """A tied weight, an unused one, a stopped gradient, a block without one, and running means."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)
        self.head.weight = self.table.weight
        self.unused = nn.Parameter(torch.ones(3))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, tokens, shift):
        h = self.table(tokens) * shift
        with torch.no_grad():
            peak = h.abs().amax(-1, keepdim=True)
        return self.head(self.norm(h / peak) * h.detach())


@pytest.mark.parametrize("path", ["inductor", "xla"])
def test_gradients_match_eager(in_process, path):
    torch.manual_seed(0)
    inputs = torch.arange(6), torch.randn(6, 4, requires_grad=True)
    verdict, _ = in_process(path, Tangled(), *inputs, train=True)
    assert verdict == ("ok", None)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Adversarial(nn.Linear):
    def forward(self, x):
        return Reversed.apply(super().forward(x))


def test_xla_refuses_a_backward_pass_that_export_would_drop(in_process):
    with pytest.raises(Unsupported, match="ReversedBackward"):
        in_process("xla", Adversarial(2, 2), torch.ones(2), train=True)


def test_a_training_run_checks_gradients_and_lists_backward_kernels(project):
    rows = project.rows("run", "bert", "--train", "--set", "dim=32", "--set", "seq=8")
    assert "no backward pass" in rows.pop("onnx")["reason"]
    for row in rows.values():
        assert (row["status"], row["mode"], row["reference"]) == ("ok", "train", "float64")
        # The key's bias has a gradient of zero, which no relative error could judge.
        assert "gradient of self.key.bias" in {output["name"] for output in row["outputs"]}
        backward = [k for k in row["kernels"] if k["backward"] and k["low_precision"] is not None]
        assert {"up", "down", "query"} <= {name for k in backward for name in k["modules"]}


def test_a_wrong_gradient_is_wrong_though_the_output_is_right(project):
    project.model(
        "net.py",
        """
        def forward(self, x):
            h = self.proj(x)
            return h + (h.detach() if torch.compiler.is_compiling() else h)
        """,
    )
    (row,) = project.rows("run", "net.py", "--train", "--paths", "xla").values()
    assert row["status"] == "wrong" and row["reason"].startswith("gradient of self.proj")


def test_a_break_that_only_training_has_is_gated_apart(project):
    project.model(
        "net.py",
        """
        def forward(self, x):
            if self.training:
                print(x)
            return self.proj(x)
        """,
    )
    for flags, breaks in (([], 0), (["--train"], 1)):
        (row,) = project.rows("check", "net.py", "--update", *flags).values()
        assert len(row["breaks"]) == breaks
    assert '"net.py (train)"' in (project.root / "crosspath-baseline.json").read_text()
