"""ONNX Runtime's CUDA provider, and as much of its handling as the CPU can show."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import onnx_ir
import onnxruntime
import pytest
import torch
from torch import nn

import crosspath
from crosspath.capture.internals.names import trace_start_ns
from crosspath.capture.kernels.onnx_profile import Form, Ran, read_profile, with_gpu_times
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Target, Unsupported
from crosspath.paths.onnx import providers
from crosspath.paths.onnx.path import prepare
from crosspath.paths.onnx.translation import write_onnx
from marks import needs_onnx_cuda

CUDA = "CUDAExecutionProvider"
ON_A_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, needs_onnx_cuda])


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
@torch.no_grad()
def test_a_cuda_graphs_buffers_are_refilled_for_each_call_and_shape(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.MaxPool2d(2)).eval().to(device)
    calls = [Inputs((torch.randn(batch, 4, 8, 8, device=device),)) for batch in (2, 3, 2, 3, 2)]
    options = {"cuda_graph": True, "nhwc": True}
    target = Target(torch.device(device), "float32", variant_options=options, dynamic_dims=True)
    compiled = prepare(Workload(model, calls[0], calls), target)
    for call in calls:
        with compiled.pipelined():
            raw = compiled.call(compiled.bind(call))
        got = compiled.read(raw)["output"]
        torch.testing.assert_close(got, model(*call.args).cpu(), rtol=1e-2, atol=1e-2)
    assert compiled.bind(calls[0]) is compiled.bind(calls[2])


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
def test_the_loader_of_a_cuda_graph_refills_its_buffers_too(project, device):
    calls = "def calls():\n    return [(torch.randn(n, 4),) for n in (3, 5)]"
    project.model("net.py", "def forward(self, x):\n    return x.relu() * 2", more=calls)
    project.rows("export", "net.py", "--paths", "onnx", "--device", device, "--to", "ship")
    manifest = json.loads((file := project.root / "ship/manifest.json").read_text())
    manifest["settings"]["cuda_graph"] = True
    if device == "cuda":
        manifest["settings"]["providers"][0][1]["enable_cuda_graph"] = 1
    file.write_text(json.dumps(manifest))
    model = runpy.run_path("ship/loader.py")["load"]()
    given = [torch.randn(rows, 4) for rows in (3, 5) * 4]
    for x, outputs in zip(given, [model(x.numpy()) for x in given], strict=True):
        assert torch.equal(torch.from_numpy(*outputs.values()), x.relu() * 2)
    assert len(model.graphs) == 2


@pytest.mark.parametrize("last, is_safe", [(torch.float16, True), (torch.float32, False)])
@torch.no_grad()
def test_tensor_cores_are_let_in_only_where_tf32_has_nothing_to_round(tmp_path, last, is_safe):
    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)).float().sin().to(last))

    model = Net(nn.Conv2d(3, 4, 1).half(), nn.BatchNorm2d(4).half(), nn.Linear(4, 4, dtype=last))
    program = torch.export.export(model.eval(), (torch.randn(1, 3, 4, 4).half(),))
    write_onnx(program, 20, tmp_path / "model.onnx")
    assert providers.convolves_only_in_half(onnx_ir.load(tmp_path / "model.onnx")) == is_safe


def test_only_small_vectors_of_int64_count_as_sizes():
    def node(*forms):
        return Ran("n", "Max", providers.CPU_PROVIDER, 0, [*forms], [Form("int64", [2])], [])

    assert node(Form("int64", [2]), Form("int64", [])).computes_sizes
    assert not any(node(x).computes_sizes for x in (Form("int64", [1, 128]), Form("float", [1])))


def test_a_cpu_build_over_the_gpus_or_another_cuda_is_named(tmp_path, monkeypatch):
    (about := tmp_path / "onnxruntime_gpu-1.30.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.30.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.CPU_PROVIDER])
    with pytest.raises(Unsupported, match=r"installed over onnxruntime-gpu.*gpu<1\.27"):
        providers.choose_provider(Target(torch.device("cuda"), "float32"))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
    assert "for CUDA 13.0, and torch for 12.8" in providers.installation_fault()


def test_the_plain_build_does_not_fall_back_to_webgpu(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_ep_webgpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.CPU_PROVIDER])
    with pytest.raises(Unsupported, match=r"pip install .*onnxruntime-gpu"):
        providers.choose_provider(Target(torch.device("cuda"), "float32"))


@torch.no_grad()
def test_a_launch_belongs_to_the_node_that_the_host_was_in_by_one_clock(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)).eval(), torch.randn(2, 4)
    target = Target(torch.device("cpu"), "float32", artifact_dir=tmp_path)
    prepare(Workload(model, Inputs((x,))), target)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(next(tmp_path.rglob("model.onnx")), options)
    with torch.profiler.profile() as profiler, torch.profiler.record_function("call"):
        session.run(None, {"input_0": x.numpy()})
    offset = (trace_start_ns(profiler) - session.get_profiling_start_time_ns()) / 1000
    (around,) = (event.time_range for event in profiler.events() if event.name == "call")
    ran = [replace(n, milliseconds=None) for n in read_profile(Path(session.end_profiling()), 1)]
    (first, _), (_, last) = ran[0].spans[0], ran[-1].spans[0]
    assert offset + around.start < first < last < offset + around.end
    timed = with_gpu_times(ran, [(last, 0.25), (last, 0.5)], 1)
    assert [node.milliseconds for node in timed] == [0, 0.75]
    assert with_gpu_times(ran, [(first - 1, 0.25)], 1) is None


def test_an_h100s_launches_are_placed_in_the_nodes_of_its_profile():
    recorded = Path(__file__).parents[1] / "data/gpu"
    ran = read_profile(recorded / "linear-softmax.onnx-profile", 4)
    assert [(n.op, n.provider, n.milliseconds) for n in ran] == [
        ("Gemm", CUDA, None),
        ("Softmax", CUDA, None),
    ]
    timed = with_gpu_times(ran, json.loads((recorded / "linear-softmax.moments").read_text()), 4)
    # The Gemm is two launches, of 6 µs for its bias and 61 for the product.
    assert [node.milliseconds for node in timed] == pytest.approx([0.067, 0.0075], rel=0.05)


@pytest.mark.gpu
@needs_onnx_cuda
def test_the_matmuls_have_the_time_and_their_result_is_in_the_memory():
    model = nn.Sequential(nn.Linear(2048, 8192), nn.Sigmoid(), nn.Linear(8192, 8)).eval().cuda()
    rows = crosspath.compare(model, (torch.randn(4096, 2048).cuda(),), paths="eager,onnx").results
    eager, onnx = (max(row.kernels, key=lambda kernel: kernel.time_ms) for row in rows)
    assert onnx.flops > 10**11 and 0.5 < onnx.time_ms / eager.time_ms < 2
    assert 1 <= rows[1].peak_memory_bytes / (4096 * 8192 * 4) < 4


@pytest.mark.gpu
@needs_onnx_cuda
def test_no_node_is_left_on_the_cpu_that_another_opset_keeps_on_the_gpu():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2)).eval().cuda()
    (row,) = crosspath.compare(model, (torch.randn(2, 3, 16, 16).cuda(),), paths="onnx").results
    assert row.is_correct and row.back_to_back_ms and row.details["cpu_nodes"] == []


@pytest.mark.gpu
@needs_onnx_cuda
def test_state_is_exported_and_bfloat16_generates(project):
    assert project.rows("export", "decode", "--paths", "onnx", "--to", "ship")["onnx"]["passed"]
    flags = ("--paths", "onnx", "--dtype", "bfloat16", "--new-tokens", 8)
    assert project.rows("generate", "llama-model", *flags)["onnx"]["status"] == "ok"
