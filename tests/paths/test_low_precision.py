import pytest
import torch
from torch import nn

import crosspath
from crosspath.models.workload import quantised


def layer(scheme):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 32), nn.Linear(32, 5)).eval()
    x = torch.randn(3, 256)
    with torch.no_grad():
        plain = model(x)
        assert quantised.quantise(model, scheme) == (1, 2)
        quantised.prepare_all(model)
        return model, x, float((model(x) - plain).norm() / plain.norm())


@pytest.mark.parametrize(
    ("scheme", "error", "size"), [("int8", 0.02, 1), ("fp8", 0.08, 1), ("int4", 0.15, 0.5)]
)
def test_each_scheme_has_its_size_and_error(scheme, error, size):
    model, _, measured = layer(scheme)
    assert error / 10 < measured < error
    assert model[0].codes.numel() * model[0].codes.element_size() == size * 256 * 32


@pytest.mark.parametrize("path", ["onnx", "xla"])
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_every_route_gives_torchs_answer(in_process, scheme, path):
    model, x, _ = layer(scheme)
    assert in_process(path, model, x)[0] == ("ok", None)


def test_a_quantized_row_stands_beside_its_own_and_says_what_ran(project):
    run = crosspath.run(
        "mlp", paths="eager,xla", quantize="int4", params={"dim": 256, "seq": 4}, device="cpu"
    )
    eager, eager4, _, xla4 = run.results
    assert [row.path for row in run.results] == ["eager", "eager+int4", "xla", "xla+int4"]
    assert {row.status for row in run.results} == {"ok"}
    assert eager4.weight_bytes < eager.weight_bytes / 7
    assert eager4.error < 1e-5 < 0.01 < eager4.quantization_error == xla4.quantization_error
    assert (eager4.low_precision_share, xla4.low_precision_share) == (1, 0)
    xla4.latency_ms = xla4.speedup_by_quantizing = type(xla4.latency_ms)(0.5, 0.4, 0.6)
    xla4.notices = []  # a disturbed timing would hide the ratio
    assert "xla+int4 the model is smaller and slower: its weights are upcast" in " ".join(
        str(run).split()
    )
