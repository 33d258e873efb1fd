"""What plain export loses, on both paths that start from an exported graph."""

import importlib
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex

from crosspath.base.errors import PathError
from crosspath.paths.contract import Unsupported
from crosspath.paths.xla import numbers

on_both = pytest.mark.parametrize("path", ["onnx", "xla"])


@torch.library.custom_op("crosspath_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@dataclass
class Box:
    value: object


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.proj, self.body = nn.Linear(4, 4), body
        self.register_buffer("total", torch.zeros(4), persistent=False)
        self.last = torch.zeros(3, 4)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


@on_both
def test_nested_inputs_and_outputs_of_any_class_pass_through(in_process, path):
    def body(self, box, *, unused, flag, ids):
        h = self.proj(box.value)
        return Box(
            {
                "h": h,
                "again": h,
                "same": box.value,
                "none": None,
                "n": 4,
                "flag": flag,
                "big": ids % 97,
                "mask": h > 0,
            }
        )

    ids = torch.tensor([2**40 + 3, 2**53 + 1])
    given = {"ids": ids, "flag": True, "unused": torch.ones(2)}
    verdict, compiled = in_process(
        path, Net(body), Box(torch.randn(3, 4).T.contiguous().T), **given
    )
    assert verdict == ("ok", None)
    assert path == "xla" or "no input for flag=True" in compiled.facts().notes[-1]


@on_both
def test_state_and_mutated_inputs_carry_over_and_state_resets(in_process, path):
    def body(self, x):
        self.total.add_(x.sum(0))
        previous, self.last = self.last, x * 3
        return x.mul_(2) + self.total + previous

    x = torch.ones(3, 4)
    verdict, compiled = in_process(path, Net(body), x)
    assert verdict == ("ok", None)
    compiled.reset()
    outcome = compiled.read(compiled.call(compiled.bind(compiled._workload.inputs.fresh())))
    assert list(outcome) == ["output", "input args[0]", "self.last", "self.total"]
    assert outcome["self.total"].tolist() == [3.0] * 4


@on_both
def test_an_op_without_a_translation_is_named_with_its_line(in_process, path):
    def body(self, x):
        return halve(x)

    line = body.__code__.co_firstlineno + 1
    with pytest.raises(
        Unsupported, match=rf"crosspath_tests\W+halve.*test_exported_paths.py:{line}"
    ):
        in_process(path, Net(body), torch.ones(4))


@on_both
def test_a_data_dependent_branch_fails_in_export_with_its_line(in_process, path):
    with pytest.raises(PathError, match=r"data-dependent condition at .*test_exported_paths.py"):
        in_process(path, Net(lambda _, x: x if x.sum() > 0 else -x), torch.ones(4))


@on_both
def test_autocast_is_traced_into_the_graph(in_process, path):
    net = Net(lambda self, x: self.proj(x).softmax(-1))
    verdict, compiled = in_process(path, net, torch.randn(3, 4), dtype="float16", autocast=True)
    assert verdict == ("ok", None)
    assert [(n.code, n.figures["dtype"]) for n in compiled.facts().notices] == [
        ("upcasts", "float16")
    ]


def test_onnx_says_when_it_has_no_kernel_for_the_dtype(in_process):
    net = Net(lambda self, x: self.proj(x).erf()).bfloat16()
    with pytest.raises(Unsupported, match="lacks a kernel in bfloat16"):
        in_process("onnx", net, torch.ones(3, 4).bfloat16(), dtype="bfloat16")


def test_xla_names_every_missing_op_and_each_size_that_depends_on_data(in_process):
    net = Net(lambda _, x: (halve(x), torch.special.bessel_j0(x), x.nonzero()))
    with pytest.raises(Unsupported, match=r"halve.*bessel_j0.*do not depend on data: aten.nonzero"):
        in_process("xla", net, torch.ones(4))


def test_xla_draws_new_random_numbers_on_each_call(in_process):
    _, compiled = in_process("xla", Net(lambda _, x: F.dropout(x, 0.25)), torch.ones(4000))
    bound = compiled.bind(compiled._workload.inputs)
    first, second = (compiled.read(compiled.call(bound))["output"] for _ in range(2))
    assert not first.equal(second)
    assert first.mean() == pytest.approx(1, abs=0.05) and first.max() == pytest.approx(4 / 3)


@on_both
def test_flex_attention_is_written_out_with_its_masks_and_groups(in_process, path):
    def body(self, q, k, bias, mask):
        def biased(score, batch, head, query, key):
            return score + bias[head] * (query - key)

        near = flex.create_block_mask(lambda b, h, q, k: q - k < 3, None, None, 8, 8, "cpu")
        wanted = flex.AuxRequest(lse=True)
        output, extra = flex.flex_attention(
            q, k, k, biased, mask, enable_gqa=True, return_aux=wanted
        )
        return output, extra.lse, flex.flex_attention(k, k, k, block_mask=near)

    before = flex.create_block_mask(lambda b, h, q, k: q > k, None, None, 8, 8, "cpu")
    given = torch.randn(2, 4, 8, 16), torch.randn(2, 2, 8, 16), torch.randn(4), before
    verdict, compiled = in_process(path, Net(body), *given)
    assert verdict == ("ok", None)
    assert any("flex_attention" in note for note in compiled.facts().notes)


def test_experts_get_their_own_rows_on_onnx(in_process):
    """torch traces its own op in bfloat16 alone, which ONNX Runtime lacks on the CPU."""
    importlib.import_module("transformers.integrations.moe")
    given = torch.randn(7, 16), torch.randn(3, 16, 8), torch.tensor([2, 2, 6], dtype=torch.int32)
    model = Net(lambda _, *each: torch.ops.transformers.grouped_mm_fallback(*each)[:6])
    assert in_process("onnx", model, *given)[0] == ("ok", None)


def test_an_lstm_keeps_the_shape_of_its_state_without_onednn(in_process, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert in_process("xla", nn.LSTM(4, 5, 2).eval(), torch.randn(2, 3, 4))[0] == ("ok", None)


def test_a_number_from_the_data_may_scale_a_tensor_but_not_size_one(in_process):
    def scaled(self, x):
        return x * (x.max().item() / 2) + x.argmax().item() % 5 + (x.sum() > 0).item()

    assert in_process("xla", Net(scaled), torch.randn(3, 4))[0] == ("ok", None)
    with pytest.raises(Unsupported, match="sizes that do not depend on data"):
        in_process("xla", Net(lambda _, x: x.new_ones(x.argmax().item())), torch.randn(3, 4))


def test_a_long_chain_of_arithmetic_on_an_open_size_is_not_from_the_data():
    def chained(self, x):
        size = x.shape[0]
        for _ in range(30):  # each step doubles the routes back to the input
            size = size * 2 + size + 1
        return x * size

    sizes = torch.export.ShapesCollection()
    sizes[x := torch.ones(8)] = {0: torch.export.Dim.AUTO}
    nodes = torch.export.export(Net(chained), (x,), dynamic_shapes=sizes).graph.nodes
    assert len(nodes) > 60 and not any(map(numbers.is_from_data, nodes))


def test_a_models_own_triton_kernel_is_named_with_its_line(project):
    source = """
        import triton, triton.language as tl

        @triton.jit
        def double(x, y):
            tl.store(y + tl.arange(0, 4), 2 * tl.load(x + tl.arange(0, 4)))

        def launch(x):
            double[(1,)](x, y := torch.empty_like(x))
            return y

        def build():
            return launch, (torch.ones(4),)
    """
    project.write("net.py", source)
    flags = ("--paths", "xla", "--device", "cpu")
    row = project.rows("run", "net.py", *flags, env={"TRITON_INTERPRET": "1"})["xla"]
    assert row["status"] == "unsupported"
    assert f"Triton kernel at net.py:{project.line_of('net.py', 'double[')}" in row["reason"]
