"""The GPU readers, on XLA programs and profiles recorded on an H200 in bfloat16."""

from pathlib import Path

import pytest
import torch

from crosspath.capture.kernel_builder import KernelBuilder, SourceOp
from crosspath.capture.kernels import matching
from crosspath.capture.kernels.hlo_kernels import HloKernels
from crosspath.capture.kernels.launches import Launch, span_finder
from crosspath.engine.model_specs import parse_spec
from crosspath.models.workload.loader import ModelLoader
from crosspath.paths.contract import Target
from crosspath.paths.export import flatten
from crosspath.paths.xla.lowering import Lowering
from crosspath.records.chips import CHIPS
from crosspath.records.kernels import Kernel

RECORDED = Path(__file__).parent.parent / "data" / "gpu"


@torch.no_grad()
def replay(name, monkeypatch, whole=True):
    monkeypatch.setattr("sys.argv", [])
    workload = ModelLoader(parse_spec(name), 0).make(from_snapshot_of=1 << 40)
    workload.module.to(torch.bfloat16)
    workload.inputs = type(workload.inputs)(tuple(x.bfloat16() for x in workload.inputs.args))
    program, _ = flatten.export(workload, workload.inputs, Target(torch.device("cpu"), "bfloat16"))
    rows = [line.split(" ", 1) for line in (RECORDED / f"{name}.launches").read_text().splitlines()]
    launches = [Launch(launch, float(time)) for time, launch in rows]
    graph = Lowering(program, on_gpu=True).program.graph_module
    found = HloKernels((RECORDED / f"{name}.hlo").read_text(), graph).on_gpu(launches).listing()
    assert [kernel.launch for kernel in found.kernels] == [launch.name for launch in launches]
    assert not (whole and (found.loose_ops or found.kernel_notes))
    return found.kernels


def test_merged_and_split_matmuls_are_credited_to_the_kernel_that_multiplies(monkeypatch):
    matmuls = [k for k in replay("llama", monkeypatch) if "linear" in k.ops]
    assert all(k.name.startswith("gemm_fusion") for k in matmuls)
    assert [k.modules for k in matmuls] == [
        ["query", "key", "value"],
        ["out"],
        ["mlp.gate", "mlp.up"],
        ["mlp.down"],
    ]


def test_library_calls_take_their_launches_in_order(monkeypatch):
    kernels = replay("llama-8b", monkeypatch)
    calls = [k for k in kernels if k.kind == "library"]
    assert [k.library for k in calls] == ["cuBLAS", "cuDNN", *["cuBLAS"] * 4]
    seq, dim, hidden = 2048, 4096, 14336
    assert calls[1].flops == 4 * dim * seq * (seq + 1) // 2
    assert (calls[-1].flops, calls[-1].bytes_written) == (2 * seq * dim * hidden, 2 * seq * dim)
    assert all(k.part_of == k.number + 1 for k in kernels if k.name == "Memset")


def test_a_convolution_keeps_the_launches_that_prepare_for_it(monkeypatch):
    kernels = replay("vit", monkeypatch)
    (convolution,) = [k for k in kernels if "convolution" in k.ops]
    assert "fprop" in convolution.launch
    assert sum(k.part_of == convolution.number for k in kernels) == 4
    assert convolution.flops == 2 * (2 * 8 * 8 * 256) * (3 * 16 * 16)


def test_every_pass_of_a_sort_belongs_to_its_op(monkeypatch):
    passes = [k for k in replay("sampler", monkeypatch, whole=False) if "sort" in k.launch]
    assert len(passes) == 10 and {k.kind for k in passes} == {"generated"}
    assert [k.ops for k in passes if not k.part_of] == [["topk"]]


def test_a_launch_that_watching_did_not_see_is_listed_with_no_op():
    builders = [
        KernelBuilder(Kernel(name=op, kind="library"), [SourceOp(op)]) for op in ("mm", "add")
    ]
    watched = [("nvjet", 0), ("only_when_watched", 1), ("at::native::add", 1)]
    plain = [Launch(name, 1.0) for name in ("nvjet", "only_unwatched", "at::native::add")]
    found = matching.by_ranges(builders, watched, plain).listing()
    assert [(k.ops, k.library) for k in found.kernels] == [
        (["mm"], "cuBLAS"),
        ([], None),
        (["add"], "ATen"),
    ]
    assert found.kernel_notes == ["no op is known for 1 of 3 launches"]


@pytest.mark.parametrize(
    ("registers", "shared", "warps", "occupancy"),
    [(32, 0, 4, 1.0), (33, 0, 4, 0.75), (128, 0, 8, 0.25), (32, 100 << 10, 4, 0.125)],
)
def test_occupancy_follows_the_scarcest_resource(registers, shared, warps, occupancy):
    assert CHIPS["sm_90"].occupancy(registers, shared, warps) == occupancy


def test_a_launch_belongs_to_the_outermost_range_that_was_open():
    find = span_finder([(10, 20, 1), (12, 14, 2), (0, 5, 0), (20, 30, 3)])
    moments = [-1, 0, 5, 7, 13, 15, 20, 21, 30, 31]
    assert [find(moment) for moment in moments] == [None, 0, 0, None, 1, 1, 1, 3, 3, None]
    assert span_finder([])(1) is None
