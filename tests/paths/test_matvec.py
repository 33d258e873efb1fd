"""Linear layers on one row, through a kernel of ours."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from crosspath.paths.transforms import matvec

# Rows and columns of the weight, and whether there is a bias.
SHAPES = [(7, 5, True), (70, 2048, False), (3, 14336, True)]


def assert_right(shape, dtype, device="cpu"):
    rows, columns, has_bias = shape
    torch.manual_seed(0)
    x = torch.randn(1, 1, columns, 2, device=device, dtype=dtype)[..., 0]
    weight = torch.randn(rows, columns, device=device, dtype=dtype) / columns**0.5
    bias = torch.randn(rows, device=device, dtype=dtype) if has_bias else None
    result = matvec.matvec(x, weight, bias)
    expected = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    allowed = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(result, expected.to(dtype), rtol=allowed, atol=allowed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_is_right_on_a_gpu(shape, dtype):
    assert_right(shape, dtype, "cuda")


@torch.no_grad()
def test_only_a_layer_on_one_row_whose_weight_nothing_writes_is_rewritten():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.many, self.written, self.last = (nn.Linear(4, 4) for _ in range(4))

        def forward(self, x):
            self.written.weight.mul_(2)
            x = self.written(self.many(self.first(x).expand(2, 4))[:1])
            return self.last(F.linear(x, x.expand(4, 4).contiguous()))

    rewritten = []

    def backend(module, _):
        matvec._rewrite(module.graph)
        found = module.graph.find_nodes(
            op="call_function", target=torch.ops.crosspath.matvec.default
        )
        rewritten.extend(node.args for node in sorted(found))
        return lambda *_: [None]

    torch.compile(Net(), backend=backend)(torch.randn(1, 4))
    first, last = rewritten
    assert "first" in first[1].name and "last" in last[1].name
