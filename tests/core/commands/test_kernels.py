import csv
import io
import json
import subprocess
import sys

import pytest
import torch

import crosspath
from crosspath.analysis.roofline import classify_bound
from crosspath.base.stats import Interval
from crosspath.capture.internals import python_backward
from crosspath.records.kernels import Kernel, Roofline
from crosspath.records.measurements import RunResult
from planted_rows import row_of

FORWARD = """
def forward(self, x):
    h = self.proj(x)
    h = h.sin() * 2
    return h + x  # [red] ```
"""


@pytest.fixture(scope="module")
def stored(module_project):
    module_project.model("net.py", FORWARD)
    done = module_project.cli("fusion", "net.py", "--out", "run")
    assert done.returncode == 0, done.stderr
    return module_project, done.stdout


def test_the_map_has_a_cell_for_each_line_and_path(stored):
    project, text = stored
    line = project.line_of("net.py", "sin")
    (row,) = [r for r in text.splitlines() if r.startswith(f"net.py:{line} ")]
    assert row.count("#") == 4 and row.count("*") == 2  # Inductor and XLA fuse it with the next
    assert f"{line},{line + 1} " in text.partition("Lines that share a kernel")[2]
    assert "proj" in project.cli("fusion", "run", "--by", "module").stdout


def test_a_stored_kernel_is_found_by_number_name_or_line_without_torch(stored):
    project, _ = stored
    place = f"net.py:{project.line_of('net.py', 'sin')}"
    shown = {
        project.cli("kernels", "run", "--paths", "inductor", "--show", which).stdout
        for which in ("2", "cpp_fused", place)
    }
    assert len(shown) == 1
    assert "h = h.sin() * 2" in (text := shown.pop()) and 'extern "C"' in text
    script = "import crosspath, sys; crosspath.report(crosspath.kernels('run'), show='all'); "
    script += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=project.root, check=True)


def test_csv_has_a_line_for_each_kernel(stored):
    text = stored[0].cli("kernels", "run", "--paths", "eager", "--format", "csv").stdout
    assert [line["kernel.name"] for line in csv.DictReader(io.StringIO(text))] == [
        "addmm",
        "sin",
        "mul",
        "add",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--show", "99"], "no kernel matches '99'"),
        (["run", "--stage", "ptx"], "Only Triton has stages"),
        (["net.py", "--stage", "pt"], "Did you mean 'ptx'?"),
        (["net.py", "--target", "sm90"], "Did you mean 'sm_90'?"),
        (["net.py", "--target", "sm_90", "--paths", "xla"], "Leave --paths out"),
        (["run", "--paths", "tvm"], "has no path 'tvm'"),
    ],
)
def test_bad_input_gets_one_message(stored, arguments, message):
    done = stored[0].cli("kernels", *arguments)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_writing_files_spares_what_is_not_ours(stored):
    project, _ = stored
    folder = project.root / "copy/kernels/net.py/cpu/inductor"
    mine = project.write(folder / "notes.txt", "mine", "")
    for _ in range(2):
        assert project.cli("kernels", "run", "--out", "copy").returncode == 0
    assert mine.read_text() == "mine" and (folder / "wrapper-1.py").exists()
    taken = project.write("taken/kernels/net.py/cpu/inductor/wrapper-1.py", "mine", "")
    done = project.cli("kernels", "run", "--out", "taken")
    assert (done.returncode, taken.read_text()) == (2, "mine")


def test_a_warm_cache_gives_the_same_files_and_follows_moved_lines(stored):
    project, _ = stored

    def files(run):
        folder = project.root / run / "kernels/net.py/cpu/inductor"
        return {file.name: file.read_text() for file in folder.iterdir()}

    row = project.rows("kernels", "net.py", "--out", "again")["inductor"]
    assert files("again") == files("run")
    assert "--target sm_90" in project.cli("report", "again").stdout
    project.model("moved/net.py", "# a new line" + FORWARD)
    moved = project.rows("kernels", "moved/net.py")["inductor"]
    numbers = [[int(at.split(":")[1]) for at in r["kernels"][1]["lines"]] for r in (row, moved)]
    assert numbers[1] == [number + 1 for number in numbers[0]]


def test_triton_is_generated_and_assembled_with_no_gpu(project):
    done = project.cli(
        "kernels", "llama-70b", "--target", "sm_90,gfx942", "--dtype", "bf16", "--out", "run"
    )
    assert "@triton.jit" in done.stdout and "and not run" in done.stdout, done.stderr
    assert "only assembled for gfx942" in done.stdout
    nvidia, amd = crosspath.load("run").results
    for row, stage, mark in ((nvidia, "sass", "EXIT"), (amd, "amdgcn", "s_endpgm")):
        generated = [k for k in row.kernels if k.kind == "generated"]
        assert len(generated) == 6 and all(k.time_ms is None for k in row.kernels)
        assert all(mark in row.files[k.files[stage]] and k.resources.registers for k in generated)
        # One kernel rotates the queries and one the keys, and each lists only its own ops.
        assert [k.ops for k in generated[1:3]] == [["mul", "neg", "cat", "mul", "add"]] * 2
        assert not any("/inductor/" in text for text in row.files.values())
    shown = project.cli("kernels", "run", "--show", "1", "--stage", "ptx", "--format", "markdown")
    assert "```ptx" in shown.stdout and ".target sm_90" in shown.stdout


def test_a_backward_pass_is_generated_with_no_gpu_and_ops_have_the_models_names(project):
    project.model("net.py", "def forward(self, x):\n    return F.silu(self.proj(x))")
    (row,) = project.rows("kernels", "net.py", "--train", "--target", "sm_90").values()
    generated = [k for k in row["kernels"] if k["kind"] == "generated"]
    assert (generated[0]["written_as"], generated[0]["backward"]) == (["silu"], False)
    (backward,) = (k for k in generated if "silu_backward" in k["written_as"])
    assert backward["backward"] and backward["lines"] == generated[0]["lines"]


def test_the_backward_pass_in_python_gives_autograds_gradients():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda _, by, x: (x * by, x + 1))
        backward = staticmethod(lambda _, first, second: (None, 3 * first + second))

    sources = [torch.randn(size, requires_grad=True) for size in ((3, 4), (4,), (1,))]
    x, bias, _ = sources
    first, _ = (x + bias).double().chunk(2, 1)
    outputs = [Scaled.apply(3, first)[0] * x[:, :2], x.sum()]
    seeds = [torch.randn_like(each) for each in outputs]
    got = python_backward.gradients_of(outputs, seeds, sources, False)
    torch.testing.assert_close(got, torch.autograd.grad(outputs, sources, seeds, allow_unused=True))


def test_generating_says_where_values_were_needed(project):
    forward = """
        def forward(self, x):
            x = (x * float(numpy.prod(x.shape))).sin()
            return x if x.sum() > 0 else -x
    """
    project.model("net.py", forward, more="import numpy")
    (row,) = json.loads(
        project.cli("kernels", "net.py", "--target", "sm_80", "--format", "json").stdout
    )["results"]
    assert row["kernels"] and row["generated_only"]
    # The stack frame that `sin` declares is no spill.
    sine = next(kernel for kernel in row["kernels"] if "sin" in kernel["ops"])
    assert "__local_depot" in row["files"][sine["files"]["ptx"]]
    assert sine["resources"]["spill_bytes"] == 0
    assert f"stops at net.py:{project.line_of('net.py', 'x.sum()')}" in row["warnings"][0]


@pytest.mark.parametrize(
    ("flops", "moved", "latency", "limit", "share"),
    [
        (8e8, 1e3, 1.1, "compute", 0.8),
        (1e3, 5e6, 1.1, "memory", 0.5),
        (8e8, 1e3, 3.0, "launches", 0.8),
    ],
)
def test_the_largest_part_of_a_call_names_its_bound(flops, moved, latency, limit, share):
    row = row_of(
        RunResult, model="m", path="p", device="cpu", dtype="", latency_ms=Interval(*[latency] * 3)
    )
    row.kernels = [
        Kernel(
            name="k", kind="library", bytes_read=moved, bytes_written=0, flops=flops, time_ms=1.0
        )
    ]
    classify_bound(row, Roofline(1e10, 1e12, 0.001, ""))
    assert (row.bound_by, row.kernels[0].share_of_limit) == (limit, pytest.approx(share))
