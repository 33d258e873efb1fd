"""`--inputs FILE`."""

from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import save_file

import crosspath
from crosspath import CrosspathError
from crosspath.engine.model_specs import parse_specs, with_loading_options
from crosspath.models.workload.loader import ModelLoader

pytestmark = pytest.mark.usefixtures("project")


def specs(model, file, **params):
    return with_loading_options(parse_specs(model, params), inputs_file=file)


def make(model, file, **params):
    return ModelLoader(*specs(model, file, **params), seed=0).make()


def test_named_inputs_are_replaced_at_the_models_precision_and_the_rest_stay():
    x = numpy.random.rand(2, 3, 8).astype(">f8")
    numpy.savez("x.npz", x=x)
    given, cos, _ = make("llama", "x.npz", dim=8, seq=3).inputs.args
    assert given.dtype == torch.float32 and given.tolist() == x.astype("f4").tolist()
    assert cos.shape == (3, 8)


def test_a_file_reaches_nested_unset_and_optional_parameters(project):
    forward = "def forward(self, pair, mask, shift=None):\n    return pair['a']"
    project.model("own_net.py", forward, "{'a': torch.zeros(1), 'b': torch.ones(1)}, None")
    given = {"pair['a']": torch.tensor([2.0]), "mask": torch.tensor(True), "shift": torch.tensor(3)}
    save_file(given, "x.safetensors")
    inputs = make("own_net.py", "x.safetensors").inputs
    assert inputs.args == ({"a": 2, "b": 1}, True) and inputs.kwargs == {"shift": 3}


def test_an_exported_program_takes_them_too():
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.zeros(2),)), "relu.pt2")
    numpy.savez("x.npz", input=[-1.0, 5.0])
    workload = make("relu.pt2", "x.npz")
    assert workload.module(*workload.inputs.args).tolist() == [0, 5]


def test_tokens_are_counted_from_the_given_inputs():
    numpy.savez("x.npz", tokens=numpy.ones((2, 3), dtype="int64"))
    assert make("llama-model", "x.npz").tokens == 6


def test_the_workers_run_on_them_and_the_row_says_so():
    numpy.savez("x.npz", x=numpy.full((1, 2, 8), numpy.nan))
    sizes = {"dim": 8, "seq": 2}
    (row,) = crosspath.run(
        "llama", inputs="x.npz", params=sizes, paths="eager", device="cpu"
    ).results
    assert row.status == "ok" and "inputs from x.npz: x; as built: cos, sin" in row.notes
    assert any("gives NaN" in note for note in row.notes)


def test_shapes_refuses_them_because_one_file_is_one_shape():
    numpy.savez("x.npz", x=numpy.ones((1, 2, 8)))
    with pytest.raises(CrosspathError, match="--inputs does not go with shapes"):
        crosspath.shapes("llama", inputs="x.npz")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    "file, write, message",
    [
        ("x.pt", lambda file: torch.save({}, file), "takes a .safetensors or .npz file"),
        ("x.npz", lambda file: None, "there is no file x.npz"),
        ("x.npz", lambda file: Path(file).write_text("text"), "not an archive of arrays"),
        ("x.safetensors", lambda file: Path(file).write_text("text"), "could not be read"),
        ("x.npz", numpy.savez, "holds no tensor"),
        ("x.npz", lambda file: numpy.savez(file, x=[Trap()]), "'x' is not an array of numbers"),
        ("x.npz", lambda file: numpy.savez(file, x=["a"]), "'x' is not an array of numbers"),
        ("x.npz", lambda file: numpy.savez(file, [1.0]), "(?s)holds 'arr_0'.*parameter: x"),
    ],
)
def test_a_bad_file_is_refused(file, write, message):
    write(file)
    with pytest.raises(CrosspathError, match=message):
        make("rmsnorm", file)
    assert not Path("unpickled").exists()
