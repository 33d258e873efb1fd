"""`--paths file:PATH`: a file that someone else exported, judged against the model."""

import json

import onnx
import pytest
import torch

NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(4, 4)

        def forward(self, x, scale):
            return {"hidden": self.proj(x) * scale, "pooled": x.sum(1)}

    def build():
        torch.manual_seed(0)
        return Net().eval(), (torch.randn(3, 4), torch.rand(3, 1))
"""
# The inputs are in another order, and one output is left out.
GRAPH = """<ir_version: 10, opset_import: ["": 20]>
net (float[n, 1] scale, float[n, 4] {x}) => (float[n, 4] hidden) {{
    given = {first}({x})
    linear = Gemm<transB = 1>(given, weight, bias)
    hidden = Mul(linear, scale)
}}"""


def write_onnx(file, model, x="x", first="Identity", off=0.0):
    proto = onnx.parser.parse_model(GRAPH.format(x=x, first=first))
    weights = {name: value.numpy().copy() for name, value in model.proj.state_dict().items()}
    weights["weight"][1, 2] += off
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(proto, file)


@pytest.fixture
def built(project):
    exec(project.write("net.py", NET).read_text(), names := {})
    return names["build"]()


def test_a_file_is_matched_by_name_and_judged_like_any_path(project, built):
    model, args = built
    write_onnx("right.onnx", model)
    write_onnx("changed.onnx", model, off=0.01)
    write_onnx("renamed.onnx", model, x="pixels")
    torch.export.save(torch.export.export(model, args), "net.pt2")
    files = ("right.onnx", "changed.onnx", "renamed.onnx", "net.pt2")
    paths = ",".join(["eager", *(f"file:{name}" for name in files)])
    done = project.cli("run", "net.py", "--paths", paths, "--device", "cpu", "--format", "json")
    _, right, changed, renamed, program = json.loads(done.stdout)["results"]
    for row in (right, program):
        assert row["status"] == "ok" and row["latency_ms"], row["reason"]
        assert {trial["status"] for trial in row["trials"]} == {"ok"}
    assert "the file has no pooled" in right["warnings"][0] and changed["status"] == "wrong"
    assert renamed["reason"] == "the file takes scale, pixels; the model takes x, scale"
    assert done.returncode == 2 and "file:renamed.onnx does not fit" in done.stderr


@pytest.mark.parametrize("name, said", [("gone.onnx", "no file"), ("net.py", "not an exported")])
def test_what_is_no_models_file_is_refused_at_once(project, built, name, said):
    done = project.cli("run", "net.py", "--paths", f"file:{name}")
    assert done.returncode == 2 and said in done.stderr


def test_an_exports_folder_and_its_package_are_judged_too(project, built):
    flags = ("--paths", "onnx,inductor:aot", "--to", "ship", "--device", "cpu")
    folders = [row["folder"] for row in project.rows("export", "net.py", *flags).values()]
    paths = ",".join(f"file:{name}" for name in (*folders, f"{folders[1]}/model.pt2"))
    judged = ("run", "net.py", "--paths", paths, "--device", "cpu")
    assert [row["reason"] for row in project.rows(*judged).values()] == [None] * 3
    project.write("net.py", NET.replace("manual_seed(0)", "manual_seed(1)"))
    assert [row["status"] for row in project.rows(*judged).values()] == ["wrong"] * 3
