"""jax.vjp through the rules, where JAX's own slope would differ from torch's or be missing."""

import jax
import torch
from torch import nn
from torch.nn import functional as F

from crosspath.paths.xla.arrays import to_jax, to_torch
from crosspath.paths.xla.lowering import Lowering


class AwkwardPoints(nn.Module):
    def forward(self, x, ids):
        allowed = (ids[:, None] > ids).expand(4, 4)
        spread = ids[:, None].expand(4, 4)
        return {
            "relu": x.relu(),
            "detach": x.detach() * x,
            "abs": x.abs(),
            "hardtanh": F.hardtanh(x),
            "elu": F.elu(x * 200),
            "max": x.max(1).values,
            "norm": x.norm(dim=1),
            "embedding": F.embedding(ids, x, padding_idx=1, scale_grad_by_freq=True),
            "product": x.scatter_reduce(0, spread, x.flip(0), "prod"),
            "pool": F.max_pool2d(x[None], 2, 1, dilation=2),
            "attention": F.scaled_dot_product_attention(x[None], x[None], x[None], allowed),
        }


def test_gradients_agree_with_autograd_at_zeros_ties_and_masked_rows():
    x = torch.tensor([[0.0, 0, 0, 0], [1, 1, -1, 0.5], [2, -3, 2, 0], [0.3, 1, -2, 4]])
    ids, cpu = torch.tensor([1, 2, 2, 0]), jax.devices("cpu")[0]
    lowering = Lowering(torch.export.export(AwkwardPoints(), (x, ids)), on_gpu=False)
    weights = [to_jax(weight, cpu) for weight in lowering.weights]
    slopes = jax.jit(jax.jacrev(lambda x: lowering(weights, [x, to_jax(ids, cpu)], None)))
    names = list(AwkwardPoints()(x, ids))
    expected = torch.autograd.functional.jacobian(
        lambda x: tuple(AwkwardPoints()(x, ids).values()), x
    )
    torch.testing.assert_close(
        dict(zip(names, map(to_torch, slopes(to_jax(x, cpu))), strict=True)),
        dict(zip(names, expected, strict=True)),
    )
