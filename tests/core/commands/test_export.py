import json
import os
import runpy
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy
import onnx
import pytest

import crosspath
from crosspath.base.errors import CrosspathError
from crosspath.commands.export import folder as export_folder
from crosspath.commands.export.command import export

CACHED = """
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
            self.cache = nn.Buffer(torch.zeros(32, 8))

        def forward(self, ids, positions):
            x = self.embed(ids)
            self.cache[positions] = x
            visible = torch.arange(32, device=ids.device) <= positions[:, None]
            scores = (x @ self.cache.T).masked_fill(~visible, -torch.inf)
            return {"logits": self.head(scores.softmax(-1) @ self.cache)[1:]}

    def step(start, count):
        return torch.arange(count) * 7 % 50 + start % 2, torch.arange(start, start + count)

    def build():
        torch.manual_seed(0)
        return Cached().eval(), step(0, 5)

    def calls():
        return [step(0, 5), step(5, 3), step(8, 4)]
"""
# Sizes that the export never saw, one call after another, against the model itself.
USER = """
    import os, sys, numpy, pytest, torch, net
    del os.environ['ORT_DISABLE_TELEMETRY']
    sys.path.insert(0, sys.argv[1])
    import loader
    torch.set_num_threads(1)
    model, shipped = net.build()[0].requires_grad_(False), loader.load()
    kept = []
    for _ in range(2):
        for ids, positions in (net.step(0, 7), net.step(7, 2)):
            given = [loader.from_numpy(x.numpy(), "int64") for x in (ids, positions)]
            kept.append((shipped(given[0], positions=given[1]), model(ids, positions)))
        numpy.testing.assert_allclose(loader.to_numpy(shipped.state["cache"]), model.cache)
        with pytest.raises(IndexError, match="positions is from -32 to 31"):
            shipped(given[0], loader.from_numpy(numpy.array([31, 32]), "int64"))
        shipped.reset()
        model.cache.zero_()
    for got, right in kept:  # no later call has overwritten one
        numpy.testing.assert_allclose(loader.to_numpy(got["logits"]), right["logits"], atol=1e-5)
    assert torch.is_grad_enabled() and torch.get_num_threads() == 1
    assert "jax" not in sys.modules or not sys.modules["jax"].config.jax_enable_x64
    assert ("onnxruntime" in sys.modules) == ("ORT_DISABLE_TELEMETRY" in os.environ)
"""
FOLDERS = {"onnx": "onnx", "xla": "xla", "inductor:aot": "inductor-aot"}


def python(*arguments, cwd, **variables):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def exported(module_project):
    module_project.write("net.py", CACHED)
    flags = ["--paths", ",".join(FOLDERS), "--to", "ship", "--out", "run", "--device", "cpu"]
    return module_project.rows("export", "net.py", *flags)


@pytest.mark.parametrize("path", FOLDERS)
def test_each_format_carries_a_kv_cache_through_other_lengths(module_project, exported, path):
    row, folder = exported[path], module_project.root / "ship" / FOLDERS[path]
    assert sorted(row["files"]) == sorted(file.name for file in folder.iterdir())
    assert [step["status"] for step in row["steps"]] == ["ok"] * 3
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["inputs"][0] == {"name": "ids", "dtype": "int64", "shape": [None]}
    assert manifest["latency_ms"] == row["latency_ms"] and manifest["error"] == row["error"]
    assert "torch" in manifest["versions"] and "cpu" in manifest["hardware"]
    done = python(
        "-c", textwrap.dedent(USER), folder, cwd=module_project.root, ORT_DISABLE_TELEMETRY="1"
    )
    assert done.returncode == 0, done.stderr


def test_the_onnx_file_has_the_models_names_and_none_of_this_machines_paths(
    module_project, exported
):
    file = module_project.root / "ship/onnx/model.onnx"
    graph = onnx.load(file).graph
    assert [value.name for value in graph.input] == ["ids", "positions", "cache"]
    assert [value.name for value in graph.output] == ["logits", "failed_checks", "cache_next"]
    assert str(module_project.root).encode() not in file.read_bytes()


def test_check_fails_when_a_weight_has_changed(module_project, exported, tmp_path):
    for file in (module_project.root / "ship/onnx").glob("*.*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert python("check.py", cwd=tmp_path).returncode == 0
    model = onnx.load(tmp_path / "model.onnx")
    bias = next(weight for weight in model.graph.initializer if weight.name.endswith("bias"))
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) * 1.01, bias.name))
    onnx.save(model, tmp_path / "model.onnx")
    done = python("check.py", cwd=tmp_path)
    assert done.returncode == 1 and "sample 1: logits has rms error" in done.stderr


@pytest.mark.parametrize("format", ["table", "markdown", "csv", "html"])
def test_the_stored_run_opens_in_every_format(module_project, exported, format):
    assert "ship/inductor-aot" in crosspath.report(module_project.root / "run", format=format)


def test_torch_compiles_artefacts_spare_a_fresh_process_the_compile(project):
    helper = "SIZE = 4\ndef shaped(x):\n    return x.view(-1, SIZE)"
    project.model("net.py", "def forward(self, x):\n    return shaped(self.proj(x))", more=helper)
    (row,) = export("net.py", "ship", paths="inductor", device="cpu", progress=False).results
    assert {"cache.bin", "loader.py", "check.py"} <= set(row.files)
    user = (
        "import sys, torch, net; sys.path.append('ship'); import loader\n"
        "model, args = net.build()\n"
        "torch.testing.assert_close(loader.load(model)(*args), model(*args))\n"
        "assert torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit'] == 1"
    )
    done = python("-c", user, cwd=project.root, TORCHINDUCTOR_CACHE_DIR=str(project.root / "cold"))
    assert done.returncode == 0, done.stderr


def test_a_path_that_is_wrong_is_not_exported(project):
    project.model("net.py", "def forward(self, x):\n    return x + torch.compiler.is_exporting()")
    done = project.cli("export", "net.py", "--paths", "onnx", "--to", "ship")
    assert done.returncode == 1 and "Not exported: the row is wrong" in done.stdout
    assert not (project.root / "ship").exists()


def test_a_model_that_training_mode_leaves_unverified_is_not_exported(project):
    project.write("net.py", "def build():\n    return nn.Dropout(), (torch.ones(64),)")
    (row,) = export("net.py", "ship", paths="eager", progress=False).results
    assert not row.files and "call .eval()" in row.missing["files"]


def test_a_loader_that_is_killed_leaves_no_copy_of_the_weights(module_project, exported, tmp_path):
    script = (
        "import os, loader; kept = loader.load(); "
        "print(*loader.Path('/proc/self/maps').open(), flush=True); os._exit(0)"
    )
    folder, env = module_project.root / "ship/inductor-aot", os.environ | {"TMPDIR": str(tmp_path)}
    mapped = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=folder, env=env)
    (library,) = {word for word in mapped.decode().split() if word.endswith(".wrapper.so")}
    assert not Path(library).exists()


def test_a_package_for_another_cpu_is_refused_before_it_is_loaded(
    module_project, exported, tmp_path
):
    folder = module_project.root / "ship/inductor-aot"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["settings"]["cpu_flags"]
    manifest["settings"]["cpu_flags"].append("avx4096")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "loader.py").write_bytes((folder / "loader.py").read_bytes())
    with pytest.raises(RuntimeError, match="a CPU with avx4096"):
        runpy.run_path(str(tmp_path / "loader.py"))["load"]()


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["inductor:aot", "xla"])
def test_a_loader_on_a_gpu_refuses_an_index_and_keeps_its_device(project, path):
    project.write("net.py", CACHED)
    (row,) = export("net.py", "ship", paths=path, device="cuda", progress=False).results
    assert row.files, row.missing
    user = (
        "import numpy, pytest, loader\n"
        "model, given = loader.load(), lambda *x: loader.from_numpy(numpy.array(x), 'int64')\n"
        "pytest.raises(IndexError, model, given(1, 50), given(0, 1))\n"
        "model.reset()\n"
        "assert numpy.isfinite(loader.to_numpy(model(given(1, 2), given(0, 1))['logits'])).all()"
    )
    done = python("-c", user, cwd=project.root / "ship", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert done.returncode == 0, done.stderr


def test_a_stopped_export_leaves_no_folder(project):
    project.model("net.py", "def forward(self, x):\n    return self.proj(x)")
    process = project.popen("export", "net.py", "--paths", "eager", "--to", "ship")
    assert any("writing its files" in line for line in process.stderr)
    while not any(project.root.glob("ship/*/check.py")) and process.poll() is None:
        pass
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130 and not (project.root / "ship").exists()


def publish(folder, **texts):
    with export_folder.staged(folder) as staging:
        for name, text in texts.items():
            (staging / name).write_text(text)
        (staging / "manifest.json").write_text('{"made_by": "crosspath"}')
        return export_folder.publish(staging)


def test_only_an_untouched_earlier_export_is_replaced(tmp_path):
    publish(tmp_path, old="1", loader="1")
    assert publish(tmp_path, loader="2") == ["loader", "manifest.json"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["loader", "manifest.json"]
    (tmp_path / "loader").write_text("mine")
    with pytest.raises(CrosspathError, match="holds loader, which has been edited"):
        publish(tmp_path, loader="3")
    assert (tmp_path / "loader").read_text() == "mine"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"paths": "onnx", "to": "."}, "holds net.py, which is not from an earlier export"),
        ({"paths": "onnx", "to": "net.py"}, "it is a file"),
        ({"paths": "onnx", "to": "ship", "out": "ship/run"}, "among the exported files"),
        ({"paths": "torch:eager", "to": "ship"}, "has no files to export"),
        ({"to": "ship"}, "export needs a path"),
        ({"paths": "onnx", "to": "ship", "train": True}, "--train does not go with export"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, options, message):
    project.write("net.py", "raise SystemExit")
    with pytest.raises(CrosspathError, match=message):
        export("net.py", **options)


def test_a_graph_that_goes_wrong_in_a_later_call_is_not_exported(project):
    forward = """
        def forward(self, x):
            self.total += (self.total < 5) if torch.compiler.is_compiling() else 1
            return self.proj(x) + self.total
    """
    project.model("net.py", forward)
    done = project.cli("export", "net.py", "--paths", "onnx", "--to", "ship", "--device", "cpu")
    assert done.returncode == 1 and "at step 6" in " ".join(done.stdout.split())
    assert not (project.root / "ship").exists()


# ONNX Runtime's path, but for ending its process at a large size, as compiled code can.
FRAGILE = """
    import os
    from crosspath.paths.onnx import path

    CAPABILITIES = {"uses_torch_export": True, "export_kind": "stand-alone"}

    def prepare(workload, target):
        compiled = path.prepare(workload, target)
        bind = compiled.bind
        compiled.bind = lambda given: os.abort() if given.args[0].shape[1] > 99 else bind(given)
        return compiled
"""


def test_if_an_unnamed_size_ends_the_process_the_loader_keeps_to_the_named_range(project):
    flags = ("--paths", "fragile", "--sweep", "seq=4,9", "--set", "dim=8", "--to", "ship")
    done = project.cli("export", "mlp", *flags, env=project.plant_paths(fragile=FRAGILE))
    assert done.returncode == 0 and "SIGABRT" in done.stdout, done.stdout + done.stderr
    model = runpy.run_path("ship/loader.py")["load"]()
    (port,) = model.manifest["inputs"]
    x = numpy.ones([size or 10 for size in port["shape"]], numpy.float32)
    assert model(x[:, :6])["output"].shape[1] == 6
    with pytest.raises(ValueError, match=r"4 <= x.shape\[1] <= 9"):
        model(x)
