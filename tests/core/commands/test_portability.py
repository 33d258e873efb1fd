from dataclasses import replace

import crosspath
from crosspath.base.stats import Interval
from crosspath.commands.portability.answers import Evidence
from crosspath.commands.portability.command import _sum_up, command_for_gpu
from crosspath.commands.portability.records import Answer, PortabilityResult
from crosspath.engine import passes
from crosspath.engine.options import read_options
from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult

CUSTOM_OP = """
@torch.library.custom_op("mine::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()

squash.register_fake(lambda x: torch.empty_like(x))
"""


def test_a_custom_op_is_named_as_what_blocks_each_way_out(project):
    forward = """
        def forward(self, x):
            h = F.scaled_dot_product_attention(*[self.proj(x)[None, None]] * 3)
            return squash(h).sin()
    """
    project.model("net.py", forward, more=CUSTOM_OP)
    done = project.cli(
        "survey", "net.py", "--device", "cpu", "--paths", "eager,xla", "--out", "run"
    )
    (row,) = crosspath.load("run/portability").results
    answers = {answer.key: answer for answer in row.answers}
    line = f"net.py:{project.line_of('net.py', 'squash(h)')}"
    assert [answers[key].lines for key in ("onnx", "stablehlo", "tpu")] == [[line]] * 3
    assert answers["assembly"].answer == "yes" and answers["collectives"].answer == "none"
    assert answers["triton_only"].answer is None
    assert crosspath.fusion("run").results[0].kernels
    page = crosspath.report("run", format="html")
    assert all(f'id="{section}"' in page for section in ("latency", "fusion", "portability"))
    assert "Not measured here" in done.stdout and "portability net.py --device cuda" in done.stdout


def test_the_command_for_a_gpu_asks_about_the_same_workload():
    row = gpu_row("eager", 1.0)
    row.model, row.params = "hf:my model", {"layers": 2}
    settings = read_options({"quantize": "int8", "random_weights": True})
    assert command_for_gpu(row, settings) == (
        "crosspath portability 'hf:my model' --device cuda --set layers=2 --dtype bfloat16 "
        "--quantize int8 --random-weights"
    )


def gpu_row(path, milliseconds, *kernels):
    row = RunResult(model="m", path=path, device="cuda", dtype="bfloat16", status="ok")
    row.latency_ms, row.samples_ms = Interval(*[milliseconds] * 3), [[milliseconds]] * 5
    row.kernels = [Kernel(number=number, **kernel) for number, kernel in enumerate(kernels, 1)]
    return row


def test_time_is_shared_out_by_who_made_each_kernel():
    matmul = {"name": "mm", "kind": "library", "library": "cuBLAS", "time_ms": 5.0}
    fused = {"name": "triton_0", "kind": "generated", "language": "triton", "time_ms": 2.0}
    memset = {"name": "Memset", "kind": "copy", "part_of": 1, "time_ms": 1.0}
    default = gpu_row("inductor", 8.0, matmul, memset, fused)
    only = gpu_row("inductor:triton-only", 10.0, fused, matmul)
    passes._confirm_no_library(only)
    routes = dict.fromkeys(("onnx", "stablehlo", "tpu"), (True, "whole"))
    shares, cost, *_ = Evidence([default, only], [], routes, "").answers()
    assert shares.figures["inductor"] == {"vendor libraries": 0.75, "generated Triton": 0.25}
    assert cost.answer == "25% more latency than Inductor, with some library kernels left"
    assert "1 × mm (cuBLAS)" in cost.evidence[-1]


def test_it_is_not_ok_when_every_path_died():
    rows = [
        replace(gpu_row(path, 1.0), status="crashed", reason="died") for path in ("eager", "xla")
    ]
    result = PortabilityResult(model="m", path="portability", device="cuda", dtype="", rows=rows)
    result.answers = [Answer(key="onnx", question="?", answer="yes")]
    _sum_up(result)
    assert (result.status, result.reason) == ("crashed", "died")


def test_no_triton_kernel_is_no_proof_that_they_assemble():
    only_library = gpu_row("inductor", 1.0, {"name": "mm", "kind": "library"})
    routes = dict.fromkeys(("onnx", "stablehlo", "tpu"), (True, "whole"))
    assembly = Evidence([only_library], [only_library], routes, "").answers()[2]
    assert (assembly.answer, assembly.evidence) == ("it has no Triton kernel to assemble", [])
