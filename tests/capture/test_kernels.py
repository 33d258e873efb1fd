"""Small models whose fusion, bytes and FLOPs are known by construction."""

import importlib
import inspect

import pytest
import torch
from torch import nn

from crosspath.capture.internals import aten_cost
from crosspath.engine.path_registry import known_paths
from crosspath.models import attention, attention_naive, bert, llama, rmsnorm, vit
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Target

PATHS = ["eager", "inductor", "onnx", "xla"]
M, K, N = 64, 96, 80


@torch.no_grad()
def listing(path, module, args):
    torch._dynamo.reset()
    workload = Workload(module.eval(), Inputs(tuple(args)))
    source = importlib.import_module(known_paths()[path].module)
    compiled = source.prepare(workload, Target(torch.device("cpu"), "float32"))
    try:
        bound = compiled.bind(workload.inputs)
        compiled.call(bound)
        count = compiled.count_kernels(bound).count
        found = compiled.kernels(bound, False)
    finally:
        compiled.close()
    assert len(found.kernels) == count
    return found


def line_of(owner, text):
    lines, first = inspect.getsourcelines(owner)
    return str(first + next(i for i, line in enumerate(lines) if text in line))


def holding(found, line):
    return [k for k in found.kernels if any(at.endswith(f":{line}") for at in k.lines) and k.ops]


class MatmulThenChain(nn.Module):
    def forward(self, a, b, c):
        matmul = a @ b
        scaled = matmul * c
        return scaled.sin() + c


@pytest.mark.parametrize("path", PATHS)
def test_a_matmul_and_a_chain_match_arithmetic(path):
    found = listing(
        path, MatmulThenChain(), (torch.randn(M, K), torch.randn(K, N), torch.randn(M, N))
    )
    (matmul,) = [k for k in found.kernels if any(map(aten_cost.is_matmul, k.ops))]
    assert holding(found, line_of(MatmulThenChain, "a @ b")) == [matmul]
    assert (matmul.kind, matmul.flops) == ("library", 2 * M * K * N)
    assert (matmul.bytes_read, matmul.bytes_written) == (4 * (M * K + K * N), 4 * M * N)
    chain = [k for k in found.kernels if k is not matmul]
    assert sorted(op for k in chain for op in k.ops) == ["add", "mul", "sin"]
    assert sum(k.flops for k in chain) == 3 * M * N
    # Fused, the chain reads two tensors and writes one. Unfused, it reads five and writes three.
    kernels, tensors = (1, 3) if path in ("inductor", "xla") else (3, 8)
    assert (len(chain), sum(k.bytes_moved for k in chain)) == (kernels, tensors * 4 * M * N)
    assert all(k.time_ms > 0 for k in found.kernels)
    assert (found.placed_ops, found.loose_ops) == (4, [])


@pytest.mark.parametrize("path", PATHS)
def test_attention_matches_arithmetic(path):
    heads, seq, size = 2, 32, 16
    found = listing(path, *attention.build(dim=heads * size, seq=seq, heads=heads))
    matmuls = [k for k in found.kernels if any(map(aten_cost.is_matmul, k.ops))]
    # Torch's fused kernel skips the masked half; the others work all of it out.
    pairs = seq * (seq + 1) // 2 if path in ("eager", "inductor") else seq * seq
    assert sum(k.flops for k in matmuls) == 4 * heads * pairs * size
    if path != "xla":
        (fused,) = matmuls
        each = 4 * heads * seq * size
        assert (fused.bytes_read, fused.bytes_written) == (3 * each, each)


def test_the_score_matrix_makes_traffic_grow_with_the_square():
    def moved(block, seq):
        return sum(k.bytes_moved for k in listing("eager", *block.build(dim=16, seq=seq)).kernels)

    assert moved(attention, 2048) == 2 * moved(attention, 1024)
    assert moved(attention_naive, 2048) / moved(attention_naive, 1024) == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("path", PATHS[1:])
@pytest.mark.parametrize(
    ("block", "sizes", "matmuls"),
    [(llama, {"seq": 8}, 7), (bert, {"seq": 8}, 6), (vit, {"image": 32}, 7), (rmsnorm, {}, 0)],
    ids=lambda value: getattr(value, "__name__", "").rpartition(".")[2],
)
def test_every_op_is_placed_and_only_matmuls_are_credited_with_them(path, block, sizes, matmuls):
    found = listing(path, *block.build(dim=64, **sizes))
    assert found.placed_ops and not found.loose_ops
    credited = [k for k in found.kernels if any(map(aten_cost.is_matmul, k.ops))]
    attends = [k for k in credited if "attention" in " ".join(k.ops)]
    assert len(credited) - len(attends) == matmuls
    assert len(attends) in ((1, 2) if matmuls else (0,))  # fused, or as its two matmuls
    assert all(k.kind == "library" for k in credited)


class Gathers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 16)

    def forward(self, tokens):
        return self.table(tokens)


@pytest.mark.parametrize("path", PATHS)
def test_a_lookup_reads_only_the_rows_that_it_takes(path):
    found = listing(path, Gathers(), (torch.tensor([3, 5]),))
    (lookup,) = [k for k in found.kernels if "embedding" in k.ops and k.bytes_written == 128]
    assert 128 <= lookup.bytes_read < 256
    assert lookup.modules == ["table"]


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        x = x.cos() + 1
        torch._dynamo.graph_break()
        x = skipped(x)
        return self.proj(x).sin()


@torch.compiler.disable
def skipped(x):
    return x.tanh()


def test_kernels_on_both_sides_of_a_break_come_in_order():
    found = listing("inductor", nn.Sequential(nn.Identity(), Inner()), (torch.randn(4, 8),))
    assert [(k.ops, k.outside_graphs, k.modules) for k in found.kernels] == [
        (["cos", "add"], False, ["1"]),
        (["tanh"], True, ["1"]),
        (["mm"], False, ["1.proj"]),
        (["sin"], False, ["1"]),
    ]
    assert {"wrapper-1.py", "wrapper-2.py", "graph-1.fx", "graph-2.fx"} <= found.files.keys()


def test_annotating_changes_nothing_in_the_wrapper_but_comments():
    from torch._inductor.utils import run_and_get_code

    def code(text):
        lines = (line.strip() for line in text.splitlines())
        return [line for line in lines if line and not line.startswith("#")]

    module, args = llama.build(dim=64, seq=8)
    noted = listing("inductor", module, args).files["wrapper-1.py"]
    torch._dynamo.reset()
    with torch.no_grad():
        _, (plain,) = run_and_get_code(torch.compile(module), *args)
    assert code(noted) == code(plain)


def test_a_convolution_is_found_after_its_batch_norm_is_folded_into_it():
    model = nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    found = listing("onnx", model, (torch.randn(1, 16, 8, 8),))
    (kernel,) = [k for k in found.kernels if "conv2d" in k.ops]
    assert kernel.library == "MLAS" and len(kernel.ops) == 3 and not found.loose_ops


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.proj = nn.Conv2d(16, 64, 1, bias=False), nn.Linear(64, 64)
        self.dropout = nn.Dropout()

    def forward(self, image):
        x = self.mix(image).flatten(2).mT.reshape(4, -1, 64)
        return x + self.dropout(self.proj(x.sin()))


@pytest.mark.parametrize("path", ["onnx", "xla"])
def test_a_matmul_is_not_taken_for_another_that_is_added_to_it(path):
    found = listing(path, Residual(), (torch.randn(1, 16, 8, 8),))
    matmuls = [k for k in found.kernels if any(map(aten_cost.is_matmul, k.ops))]
    assert [(k.modules[0], k.flops) for k in matmuls] == [
        ("mix", 2 * 64 * 16 * 64),
        ("proj", 2 * 64 * 64 * 64),
    ]
    assert not found.loose_ops and all(kernel.lines for kernel in found.kernels)


class Scatters(nn.Module):
    def forward(self, x, index):
        values = x.sin()
        return torch.zeros(4, 8).scatter(-1, index, values)


def test_what_a_scatter_computes_on_the_way_is_in_its_kernel():
    found = listing("inductor", Scatters(), (torch.randn(4, 2), torch.tensor([[0, 5]] * 4)))
    assert holding(found, line_of(Scatters, "sin")) and not found.loose_ops
