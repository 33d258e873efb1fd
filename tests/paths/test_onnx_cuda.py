"""ONNX Runtime's CUDA provider, and as much of its handling as the CPU can show."""

import onnxruntime
import pytest
import torch
from torch import nn

import crosspath
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Target, Unsupported
from crosspath.paths.onnx import providers
from crosspath.paths.onnx.path import prepare

CUDA = "CUDAExecutionProvider"
needs_cuda = pytest.mark.skipif(
    CUDA not in onnxruntime.get_available_providers(), reason="onnxruntime-gpu is not installed"
)
ON_A_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])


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


@pytest.mark.gpu
@needs_cuda
def test_no_node_is_left_on_the_cpu_that_another_opset_keeps_on_the_gpu():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2)).eval().cuda()
    (row,) = crosspath.compare(model, (torch.randn(2, 3, 16, 16).cuda(),), paths="onnx").results
    assert row.is_correct and row.back_to_back_ms and row.details["cpu_nodes"] == []


@pytest.mark.gpu
@needs_cuda
def test_state_is_exported_and_bfloat16_generates(project):
    assert project.rows("export", "decode", "--paths", "onnx", "--to", "ship")["onnx"]["passed"]
    flags = ("--paths", "onnx", "--dtype", "bfloat16", "--new-tokens", 8)
    assert project.rows("generate", "llama-model", *flags)["onnx"]["status"] == "ok"
