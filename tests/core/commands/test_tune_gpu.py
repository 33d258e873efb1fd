"""`inductor:aot`, back-to-back times, `tune` and `export`, as only a GPU can show them."""

import contextlib
import json

import pytest
import torch

from marks import needs_onnx_cuda, needs_webgpu

pytestmark = pytest.mark.gpu
ONNX = [
    pytest.param("onnx", marks=needs_onnx_cuda),
    pytest.param("onnx:webgpu", marks=needs_webgpu),
]


def test_each_path_is_timed_back_to_back_and_aot_lists_its_launches(project):
    rows = project.rows("run", "mlp", "--paths", "eager,inductor:aot,xla")
    for path, row in rows.items():
        assert (path, row["status"], row["reason"]) == (path, "ok", None)
        assert row["back_to_back_ms"], (path, row["missing"])
    kernels = rows["inductor:aot"]["kernels"]
    assert len(kernels) == rows["inductor:aot"]["kernel_count"]
    assert all(kernel["time_ms"] for kernel in kernels)
    generated = next(kernel for kernel in kernels if kernel["language"] == "triton")
    assert "@triton.jit" in rows["inductor:aot"]["files"][generated["files"]["source"]]
    assert generated["lines"][0].partition(":")[0].endswith("mlp.py")


@pytest.mark.parametrize("path", ONNX)
def test_each_provider_is_timed_back_to_back(project, path):
    row = project.rows("run", "mlp", "--paths", path)[path]
    assert (row["status"], row["reason"]) == ("ok", None)
    assert row["back_to_back_ms"], row["missing"]


@pytest.mark.parametrize("path", ["inductor:aot", "inductor:cudagraphs", "xla", *ONNX])
def test_a_kv_cache_is_exported(project, path):
    done = project.cli("export", "decode", "--dtype", "float16", "--paths", path, "--to", "out")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((project.root / "out/manifest.json").read_text())["device"] == "cuda"


def test_xla_exports_open_axes_in_bfloat16(project):
    flags = ["--dtype", "bfloat16", "--sweep", "seq=64,33", "--paths", "xla", "--to", "out"]
    done = project.cli("export", "llama", *flags)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_captured_call_wins_on_many_small_ops_and_its_lines_replay_new_inputs(project):
    forward = """
        def forward(self, x):
            for _ in range(40):
                x = self.proj(x).sin()
            return x
    """
    calls = "def calls():\n    return [(torch.randn(n, 4),) for n in (3, 5, 3)]"
    file = project.model("net.py", forward, more=calls)
    rows = project.rows("tune", "net.py", "--paths", "eager", "--for", "throughput")
    winner = rows["eager+captured"]
    assert winner["chosen"] and winner["confirmed"] and winner["back_to_back_ms"], rows
    assert [step["status"] for step in winner["steps"]] == ["ok"] * 3
    source = {}
    exec(file.read_text(), source)
    given = {"model": source["build"]()[0].cuda()}
    with torch.no_grad():
        exec(winner["snippet"], given)
        for x in torch.randn(3, 3, 4, device="cuda"):
            torch.testing.assert_close(given["fast"](x), given["model"](x))


def test_with_many_shapes_a_package_and_its_lines_leave_out_cudnns_attention(project):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("torch prefers cuDNN's attention only from Hopper on")
    source = """
        class Net(torch.nn.Module):
            def forward(self, x):
                return torch.nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos())

        def calls():
            return [(torch.randn(1, 4, n, 64),) for n in range(8, 48)]

        def build():
            return Net(), calls()[0]
    """
    file = project.write("net.py", source)
    flags = ["--paths", "inductor:aot", "--dtype", "float16", "--budget", "150"]
    row = project.rows("tune", "net.py", *flags)["inductor:aot"]
    assert (row["status"], row["reason"]) == ("ok", None)
    assert any("not cuDNN's" in note for note in row["notes"])
    x = torch.randn(1, 4, 20, 64, device="cuda").half()
    given = {}
    exec(file.read_text(), given)
    given |= {"model": given["Net"](), "args": (x,), "kwargs": {}}
    with contextlib.chdir(project.root):
        exec(row["snippet"], given)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(given["fast"](x), given["model"](x), atol=5e-3, rtol=0)
    assert any("pytorch_flash" in event.name for event in profile.events())
    assert torch.backends.cuda.cudnn_sdp_enabled()
