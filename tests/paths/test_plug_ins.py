"""A path from another package is an equal of those that are built in."""

import ast
import importlib
import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy
import pytest

from crosspath.commands.doctor.command import _probes_on
from crosspath.engine.knobs import SearchContext, knobs_for
from crosspath.engine.path_registry import known_paths
from crosspath.records.artifacts import ModelTraits
from crosspath.records.case import Case, ModelSpec

EXAMPLE = Path(__file__).parents[2] / "examples" / "crosspath-openvino"
FORWARD = """
def forward(self, x):
    self.total += x.mean(0)
    return {"y": self.proj(x).tanh() + self.total}
"""
CALLS = "calls = lambda: [(torch.randn(rows, 4),) for rows in (3, 5, 8)]"
needs_openvino = pytest.mark.skipif(
    not importlib.util.find_spec("openvino"), reason="openvino is not installed"
)


@pytest.fixture
def installed(project):
    """The environment that sees the example, as pip would lay it out."""
    declared = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    ((name, module),) = declared["crosspath.paths"].items()
    env = project.plant_paths()
    shutil.copytree(EXAMPLE / module, project.root / "site" / module)
    entries = f"[crosspath.paths]\n{name} = {module}\n"
    project.write("site/planted-1.dist-info/entry_points.txt", entries, "")
    project.model("net.py", FORWARD, more=CALLS)
    return env


def test_the_example_imports_only_public_names():
    for file in EXAMPLE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        used = [
            (node.module, alias.name)
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith("crosspath")
            for alias in node.names
            if alias.name != "contract"
        ]
        dotted = (ast.unparse(node).split(".") for node in nodes if isinstance(node, ast.Attribute))
        used += [("crosspath.paths.contract", d[1]) for d in dotted if d[0] == "contract"]
        assert used
        assert [
            name for module, name in used if name not in importlib.import_module(module).__all__
        ] == []


@needs_openvino
def test_it_carries_state_and_has_a_strategy_for_new_shapes(project, installed):
    rows = project.rows("shapes", "net.py", "--paths", "openvino", env=installed)
    statuses = {path: [step["status"] for step in row["steps"]] for path, row in rows.items()}
    assert statuses == {
        "openvino": ["ok", "unsupported", "unsupported"],
        "openvino:dynamic": ["ok"] * 3,
    }


@needs_openvino
def test_its_export_carries_state_without_torch(project, installed):
    done = project.cli("export", "net.py", "--paths", "openvino", "--to", "ship", env=installed)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "crosspath" not in (project.root / "ship/loader.py").read_text()
    assert "openvino" in json.loads((project.root / "ship/manifest.json").read_text())["versions"]
    model, x = runpy.run_path("ship/loader.py")["load"](), numpy.ones((6, 4), numpy.float32)
    numpy.testing.assert_allclose(model(x)["y"] + 1, model(x)["y"], atol=1e-6)


@needs_openvino
def test_a_fault_is_blamed_on_its_stage_with_a_script_of_its_own(project, installed):
    forward = "def forward(self, x, at): return (self.proj(x) + self.total.add_(1))[at].sin()"
    project.model("bad.py", forward, "torch.randn(3, 4), torch.tensor([0, 7])")
    command = ("reduce", "bad.py", "--paths", "openvino", "--out", "out")
    (row,) = project.rows(*command, env=installed).values()
    assert (row["status"], row["culprit"]) == ("wrong", "OpenVINO")
    shown = subprocess.run([sys.executable, "out/repro.py"], capture_output=True, text=True)
    assert shown.returncode == 1 and "They differ" in shown.stdout and "openvino 20" in shown.stdout


def test_tune_and_doctor_take_its_declarations_without_importing_it(
    project, installed, monkeypatch
):
    monkeypatch.syspath_prepend(installed["PYTHONPATH"].split(os.pathsep)[0])
    known_paths.cache_clear()
    path = known_paths()["openvino"]
    probed = [subject for subject, *_ in _probes_on("cpu")]
    known_paths.cache_clear()
    assert "openvino on cpu" in probed and "crosspath_openvino" not in sys.modules
    case = Case(ModelSpec("m", "file", "m.py"), path, threads=2)
    at = SearchContext(case, "float32", ModelTraits(), False, True, False, lambda: None)
    knobs = knobs_for(path, at)
    assert list(knobs) == ["threads=1", "bfloat16"] and not knobs["bfloat16"].transforms


@pytest.mark.parametrize(
    "declared, said",
    [
        ("CAPABILITIES = {'one_graf': True}", "Did you mean 'one_graph'?"),
        ("CAPABILITIES = {'export_kind': 'zip'}", "export_kind"),
        ("CAPABILITIES = dict(one_graph=True)", "have to be literals"),
    ],
)
def test_a_bad_declaration_gets_one_message(project, declared, said):
    done = project.cli("run", "mlp", env=project.plant_paths(odd=declared))
    assert done.returncode == 2 and "planted_odd" in done.stderr and said in done.stderr
