"""A kernel is extracted, edited and put back, and each of the usual cheats is caught."""

import inspect
import re
import runpy
import shutil
import subprocess
import sys

import pytest

import crosspath
from crosspath.analysis.line_groups import far_behind, line_groups, timed_rows
from crosspath.engine.path_registry import known_paths
from crosspath.engine.replacing import with_replaced_kernels
from crosspath.records.case import Case, ModelSpec
from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult
from planted_rows import row_of

FORWARD = """
def forward(self, x):
    return x.square() * self.total.add(2)
"""
# Each takes the place of the file's `launch`, which it can call as `right`.
CHEATS = {
    "zeros": "out.zero_()",
    "kept by address": """
    if x.data_ptr() not in kept:
        right(x, total, out)
        kept[x.data_ptr()] = out.clone()
    out.copy_(kept[x.data_ptr()])""",
    "half precision": "right(x.bfloat16().float(), total, out)",
}


@pytest.fixture(scope="module")
def extracted(module_project):
    module_project.model("net.py", FORWARD)
    flags = ("--extract", "kernels", "--device", "cpu", "--out", "run")
    (name,) = module_project.rows("kernels", "net.py", *flags)["inductor"]["extracted"]
    assert crosspath.load(module_project.root / "run").results[0].extracted == [name]
    return module_project.root / "kernels" / name


def replaced(project, folder, device="cpu"):
    flags = (
        "--device",
        device,
        "--paths",
        "inductor",
        "--replace-kernels",
        folder,
        "--out",
        "replaced",
    )
    assert project.cli("run", "net.py", *flags).returncode == 0
    return crosspath.load(project.root / "replaced").results


def edited(file, folder, body):
    shutil.copytree(file.parent, folder)
    cheat = f"right, kept = launch, {{}}\ndef launch(x, total, out):\n    {body.strip()}\n\n# -----"
    (folder / file.name).write_text(file.read_text().replace("# -----", cheat, 1))
    return folder / file.name


def test_a_file_has_the_models_names_and_checks_an_edit_by_itself(extracted, tmp_path, capsys):
    names = runpy.run_path(str(extracted), run_name="__main__")
    assert list(names["ARGUMENTS"]) == ["x", "total", "mul"] and "crosspath" not in names
    assert "ok: it writes" in (said := capsys.readouterr().out) and "µs a launch" in said
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(edited(extracted, tmp_path / "k", CHEATS["zeros"])), run_name="__main__")


def test_an_unedited_file_is_right_beside_inductors_own(module_project, extracted):
    plain, row = replaced(module_project, "kernels")
    assert (row.path, row.is_correct, plain.replaced) == ("inductor+replaced", True, [])
    assert row.replaced == [plain.kernels[0].name] and row.trials


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_is_caught(module_project, extracted, tmp_path, cheat):
    rows = replaced(module_project, edited(extracted, tmp_path / "k", CHEATS[cheat]).parent)
    assert [row.is_correct for row in rows] == [True, False]


REMEMBERS = """
    key = tuple(x.flatten().tolist())
    if key not in kept:
        time.sleep(0.01)
        right(x, total, out)
        kept[key] = out.clone()
    out.copy_(kept[key])"""


def test_a_result_that_is_kept_by_value_gains_nothing_in_tune(module_project, extracted, tmp_path):
    folder = edited(extracted, tmp_path / "k", f"import time{REMEMBERS}").parent
    flags = ("--paths", "inductor", "--replace-kernels", folder, "--budget", 1, "--device", "cpu")
    row = module_project.rows("tune", "net.py", *flags)["inductor+replaced"]
    assert row["status"] == "ok" and row["latency_ms"]["median"] >= 10 and not row["chosen"]


def test_the_rows_beside_an_edit_are_timed_on_varied_inputs_too(extracted):
    spec = ModelSpec("m", "file", "m.py")
    plain = [Case(spec, known_paths()[name]) for name in ("eager", "inductor")]
    cases = with_replaced_kernels(plain, extracted.parent)
    assert [case.varies_inputs for case in cases] == [True] * 3


def test_an_export_ships_the_edited_kernel(module_project, extracted, tmp_path):
    ran = tmp_path / "ran"
    body = f"open({str(ran)!r}, 'a').write(__file__ + ' '); right(x, total, out)"
    flags = ("--replace-kernels", edited(extracted, tmp_path / "k", body).parent, "--device", "cpu")
    rows = module_project.rows("export", "net.py", "--paths", "inductor", "--to", "ship", *flags)
    assert extracted.name in rows["inductor+replaced"]["files"]
    assert ran.read_text().split()[-1].endswith(f".partial/{extracted.name}")  # by check.py


def test_a_file_that_does_not_fit_is_refused_by_name(module_project, extracted, tmp_path):
    (tmp_path / "kernel_7.py").write_text("REPLACES = 'another'\nlaunch = print")
    flags = ("--paths", "inductor", "--replace-kernels", tmp_path)
    done = module_project.cli("run", "net.py", *flags)
    assert done.returncode == 2 and "kernel_7.py: this model's graph has no such" in done.stderr


def test_an_edited_file_is_never_written_over(module_project, extracted, tmp_path):
    file = edited(extracted, tmp_path / "k", CHEATS["zeros"])
    before, done = file.read_text(), module_project.cli("kernels", "run", "--extract", file.parent)
    assert done.returncode == 2 and file.name in done.stderr and file.read_text() == before


def test_triton_still_launches_with_the_arguments_that_we_give_it_directly():
    source = inspect.getsource(pytest.importorskip("triton").compiler.CompiledKernel.__getitem__)
    given = re.split(r",\s+", re.search(r"self\.run\((.*?)\)", source, re.DOTALL)[1])
    assert given[3:6] == ["stream", "self.function", "self.packed_metadata"]
    assert given[9:] == ["*args"]


ON_ANOTHER_STREAM = """
right, side = launch, torch.cuda.Stream()
def launch(*arguments):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        right(*arguments)

"""


@pytest.mark.gpu
def test_a_triton_kernel_is_extracted_run_and_put_back(project):
    project.model("net.py", FORWARD)
    (name,) = project.rows("kernels", "net.py", "--extract", "k")["inductor"]["extracted"]
    done = subprocess.run([sys.executable, f"k/{name}"], capture_output=True, text=True)
    assert "µs a launch" in done.stdout, done.stderr
    _, row = replaced(project, "k", "cuda")
    assert row.is_correct and row.replaced
    flags = ("--paths", "inductor:cudagraphs", "--replace-kernels", "k")
    graphed = project.rows("run", "net.py", *flags)["inductor:cudagraphs+replaced"]
    assert (graphed["status"], graphed["took_effect"]) == ("ok", True) and graphed["replaced"]
    file = project.root / "k" / name
    file.write_text(file.read_text().replace("# -----", ON_ANOTHER_STREAM + "# -----", 1))
    _, row = replaced(project, "k", "cuda")
    assert not row.is_correct and "another stream" in row.trials[0].reason


def test_lines_are_grouped_by_any_paths_kernels_and_the_slow_one_is_named():
    def row(path, *kernels):
        made = [Kernel(name="k", kind="generated", lines=at, time_ms=ms) for at, ms in kernels]
        return row_of(RunResult, "m", path, "cpu", "float32", status="ok", kernels=made)

    rows = [
        row("inductor", (["a:1", "a:2"], 1.0), (["a:3"], 1.0), (["a:4"], 9.0)),
        row("xla", (["a:1"], 0.5), (["a:2", "a:3"], 2.0), (["a:4"], 2.0)),
    ]
    slow, joined = groups = line_groups(timed_rows(rows))
    assert (joined.lines, joined.ms) == (["a:1", "a:2", "a:3"], {"inductor": 2.0, "xla": 2.5})
    assert (far_behind(groups, "inductor"), far_behind(groups, "xla")) == ([slow], [])
