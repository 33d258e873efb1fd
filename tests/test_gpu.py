"""What only a real GPU can show. The rest of the suite covers the same code on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from marks import needs_onnx_cuda, needs_webgpu

pytestmark = pytest.mark.gpu


@needs_onnx_cuda
def test_llama_in_float16_is_ok_on_every_default_path(project):
    rows = project.rows("run", "llama", "--dtype", "float16")
    statuses = {path: (row["device"], row["status"], row["reason"]) for path, row in rows.items()}
    paths = ("eager", "inductor", "inductor:cudagraphs", "onnx", "xla")
    assert statuses == dict.fromkeys(paths, ("cuda", "ok", None))
    assert rows["onnx"]["details"]["provider"] == "CUDAExecutionProvider"
    assert rows["onnx"]["details"]["cpu_nodes"] == []
    assert rows["inductor:cudagraphs"]["took_effect"]
    assert "attention runs in cuDNN's fused kernel" in rows["xla"]["notes"]
    assert 0 < rows["inductor"]["kernel_count"] < rows["eager"]["kernel_count"]
    assert all(rows[path]["peak_memory_bytes"] > 0 for path in paths if path != "onnx")


@pytest.mark.parametrize("dtype, low, high", [("float32", 0, 3e-6), ("tf32", 1e-5, 3e-3)])
def test_one_setting_drives_the_precision_of_every_path(project, dtype, low, high):
    rows = project.rows("run", "vit", "--dtype", dtype, "--paths", "eager,xla")
    assert all(low < row["error"] < high and row["status"] == "ok" for row in rows.values())
    assert rows["xla"]["error"] < 10 * rows["eager"]["error"]


@needs_onnx_cuda
def test_cuda_graphs_say_when_a_mutated_input_kept_them_from_working(project):
    forward = (
        "def forward(self, x):\n    self.total.add_(x.sum(0))\n    return self.proj(x.mul_(2))"
    )
    project.model("net.py", forward)
    rows = project.rows("run", "net.py", "--paths", "inductor:cudagraphs,onnx,xla")
    assert [row["status"] for row in rows.values()] == ["ok"] * 3
    assert not rows["inductor:cudagraphs"]["took_effect"]
    assert "mutated inputs" in " ".join(rows["inductor:cudagraphs"]["warnings"])


@needs_onnx_cuda
def test_autocast_reaches_the_exported_paths(project):
    rows = project.rows(
        "run", "gpt2", "--autocast", "--dtype", "float16", "--paths", "eager,onnx,xla"
    )
    assert [(row["status"], row["reason"]) for row in rows.values()] == [("ok", None)] * 3
    assert all(row["error"] > 1e-5 for row in rows.values())


def test_freezing_and_autotuning_prove_that_they_took_effect(project):
    paths = "inductor:freezing,inductor:max-autotune"
    sizes = ("--set", "dim=64", "--set", "hidden=64", "--set", "seq=16")
    rows = project.rows(
        "run", "mlp", "--paths", paths, "--autocast", *sizes, env={"CROSSPATH_CACHE": ""}
    )
    assert [(row["status"], row["took_effect"]) for row in rows.values()] == [("ok", True)] * 2
    assert rows["inductor:max-autotune"]["details"]["autotuned_ops"] > 0


def test_one_run_covers_both_devices_with_the_same_weights(project):
    import crosspath

    run = crosspath.run("mlp", device="cpu,cuda", paths="eager")
    assert [(row.device, row.status) for row in run.results] == [("cpu", "ok"), ("cuda", "ok")]
    assert len({row.fingerprint for row in run.results}) == 1
    live = crosspath.compare(nn.Linear(4, 4).cuda().eval(), torch.ones(2, 4).cuda(), paths="eager")
    assert [(row.device, row.status) for row in live.results] == [("cuda:0", "ok")]


def test_doctor_finds_the_gpu_paths(project):
    import crosspath

    works = {finding.subject: finding.works for finding in crosspath.doctor()}
    assert works["eager on cuda"] and works["inductor on cuda"] and works["xla on cuda"]


class Attend(nn.Module):
    def forward(self, q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, attn_mask=mask, enable_gqa=True)


@pytest.mark.parametrize("mask_kind", ["padding", "bias"])
def test_cudnn_attention_takes_masks_and_gives_zeros_for_a_fully_masked_row(
    in_process, mask_kind, monkeypatch
):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    torch.manual_seed(0)
    q, k = torch.randn(2, 4, 32, 64).half(), torch.randn(2, 2, 48, 64).half()
    if mask_kind == "padding":
        mask = (torch.arange(48) < torch.tensor([30, 0])[:, None])[:, None, None]
    else:
        mask = torch.randn(4, 32, 48).half()
        mask[:, 3] = -torch.inf
    # The tensors stay on the CPU, so that the expected values come from torch's plain attention.
    verdict, compiled = in_process("xla", Attend(), q, k, mask, dtype="float16", device="cuda")
    assert verdict == ("ok", None)
    assert compiled.facts().notes == ["attention runs in cuDNN's fused kernel"]


def test_every_launch_is_listed_and_tied_to_its_ops(project):
    paths = "eager,inductor,inductor:cudagraphs,xla"
    rows = project.rows("kernels", "llama", "--dtype", "bfloat16", "--paths", paths)
    for row in rows.values():
        assert len(row["kernels"]) == row["kernel_count"] and not row["loose_ops"]
        assert {"cuDNN"} <= {k["library"] for k in row["kernels"] if k["ops"]}
        assert all(k["lines"] or k["kind"] == "copy" for k in row["kernels"])
    real = rows["inductor"]
    triton = [k for k in real["kernels"] if k["language"] == "triton"]
    assert all("EXIT" in real["files"][k["files"]["sass"]] and k["resources"] for k in triton)
    offline = project.rows("kernels", "llama", "--dtype", "bfloat16", "--target", "sm_90")
    generated = [k for k in offline["inductor"]["kernels"] if k["kind"] == "generated"]
    assert [k["ops"] for k in generated] == [k["ops"] for k in triton]


def test_training_is_right_and_its_backward_launches_have_lines(project):
    paths = "eager,inductor,inductor:cudagraphs,xla"
    rows = project.rows("run", "llama", "--train", "--dtype", "bfloat16", "--paths", paths)
    assert {path: row["reason"] for path, row in rows.items()} == dict.fromkeys(paths.split(","))
    for path in ("eager", "inductor", "xla"):
        assert any(k["backward"] and "mlp.up" in k["modules"] for k in rows[path]["kernels"]), path


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_torch_runs_real_low_precision_kernels(project, scheme):
    arguments = ("--quantize", scheme, "--dtype", "bfloat16", "--paths", "inductor")
    rows = project.rows("run", "mlp", "--set", "seq=4", *arguments)
    assert [row["reason"] for row in rows.values()] == [None] * 2
    assert rows[f"inductor+{scheme}"]["low_precision_share"] == 1


@pytest.mark.parametrize("model", ["bert", "hf:./llama", "convolution.py"])
def test_triton_only_launches_no_library_kernel(project, model):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=256, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    project.write(
        "convolution.py",
        """
        def build():
            layers = nn.Conv2d(16, 16, 3, dilation=2), nn.ConvTranspose2d(16, 16, 3, 2)
            return nn.Sequential(*layers).eval(), (torch.randn(1, 16, 8, 8),)
        """,
    )
    (row,) = project.rows(
        "run", model, "--dtype", "bf16", "--paths", "inductor:triton-only"
    ).values()
    assert (row["status"], row["reason"], row["took_effect"]) == ("ok", None, True), row["reason"]
    templated = "convolution" if model.endswith(".py") else "flex_attention"
    assert any(templated in kernel["ops"] for kernel in row["kernels"])


THIRD_PARTY = """
class Planted(nn.Module):
    def __init__(self, inner, size):
        super().__init__()
        self.inner, self.size = inner, size

    def forward(self, x):
        y = self.inner(x)
        y = getattr(y, "logits", y)
        return y + self.size * y.roll(1, -1) if torch.compiler.is_exporting() else y

def resnet(size=0.0):
    import torchvision
    return Planted(torchvision.models.resnet18(), size).eval(), (torch.randn(2, 3, 224, 224),)

def llama(size=0.0):
    import transformers
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=512, intermediate_size=2048, num_hidden_layers=4,
        num_attention_heads=8, use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    return Planted(model, size).eval(), (torch.randint(2000, (1, 64)),)
"""


@needs_webgpu
@pytest.mark.parametrize("model, needs", [("resnet", "torchvision"), ("llama", "transformers")])
def test_webgpus_rounding_is_not_wrong_and_a_fault_of_its_size_is(project, model, needs):
    pytest.importorskip(needs)
    project.write("net.py", THIRD_PARTY)
    command = ("run", f"net.py:{model}", "--dtype", "float16", "--paths", "eager,onnx:webgpu")
    eager, rounded = project.rows(*command).values()
    assert rounded["status"] in ("ok", "imprecise"), rounded["reason"]
    assert {trial["status"] for trial in rounded["trials"]} <= {"ok", "imprecise"}
    size = max(rounded["error"], rounded["outputs"][0]["rms_allowed"])
    planted = project.rows(*command, "--set", f"size={size}")["onnx:webgpu"]
    print(
        model, eager["error"], *((r["status"], r["error"], r["reason"]) for r in (rounded, planted))
    )
    assert planted["status"] == "wrong"


def test_an_index_out_of_range_ends_a_context_and_costs_nothing_else(project):
    forward = "def forward(self, index):\n    return self.proj.weight[index].sin()"
    project.model("net.py", forward, "torch.tensor([0, 3, 1, 2])")
    _, inductor, xla = project.rows(
        "run", "net.py", "--paths", "eager,inductor,xla", "--stress"
    ).values()
    assert inductor["status"] == xla["status"] == "ok" and inductor["latency_ms"]
    assert {trial["status"] for trial in inductor["trials"]} == {"ok"}
    assert inductor["trials"][-1]["reason"] == "it raises, as eager does"
    assert (xla["trials"][-1]["name"], xla["trials"][-1]["status"]) == (
        "an index out of range",
        "wrong",
    )
