"""timm's and torchvision's models, one submodule of a model, and weights drawn in parallel."""

import shlex

import pytest
import torch

from crosspath.base.errors import CrosspathError
from crosspath.engine.options import read_options
from crosspath.models.workload.loader import ModelLoader
from crosspath.models.workload.parallel_init import ParallelInit


def made(name, **options):
    (spec,) = read_options(options).specs(name)
    return ModelLoader(spec, 0).make()


@pytest.mark.parametrize("name", ["timm:test_resnet", "torchvision:shufflenet_v2_x0_5"])
def test_a_vision_model_with_random_weights_depends_on_its_image(name):
    workload = made(name, random_weights=True, params={"batch": 2, "size": 32})
    (images,) = workload.inputs.args
    first, second = workload.module(images)
    assert images.shape == (2, 3, 32, 32) and (first - second).std() > first.std() / 100


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_misspelt_vision_model_gets_a_suggestion(library):
    with pytest.raises(CrosspathError, match="Did you mean 'resnet18'"):
        made(f"{library}:resnet_18", random_weights=True)


def test_weights_drawn_in_parallel_depend_on_the_seed_alone():
    def drawn():
        torch.manual_seed(0)
        with ParallelInit():
            return torch.empty(3, 1 << 20).normal_(0, 2)

    weights = drawn()
    assert weights.equal(drawn()) and not weights[0].equal(weights[1])
    assert weights.std() == pytest.approx(2, 0.01)


BRANCHES = """
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    def build():
        body = nn.Sequential(nn.Linear(512, 512), nn.Tanh())
        return nn.Sequential(body, Head(512, 512)).eval(), (torch.ones(64, 512),)
"""


def test_a_model_that_does_not_export_names_the_parts_that_do_and_they_run(project):
    project.write("net.py", BRANCHES)
    flags = ("--paths", "eager,xla", "--device", "cpu")
    refused = project.rows("run", "net.py", *flags)["xla"]
    (found,) = (each["figures"] for each in refused["notices"] if each["code"] == "exportable")
    assert refused["status"] == "failed" and list(found["shares"]) == ["0"] and found["complete"]
    assert shlex.split(found["command"])[2:] == ["net.py", "--submodule", "0"]
    part = project.rows("run", "net.py", "--submodule", "0", *flags)["xla"]
    assert part["status"] == "ok" and part["weight_bytes"] == 4 * 513 * 512
    with pytest.raises(CrosspathError, match="Those at the top are: 0, 1"):
        made("net.py", submodule="body")
