"""Each family of rules against eager. A family is one model, with one output an op."""

import importlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import crosspath
from crosspath.paths.xla.rules import pointwise

sdpa = F.scaled_dot_product_attention


def arithmetic(x, n):
    unit, positive = x.tanh() * 0.9, x.abs() + 1.1
    names = [
        name for name in pointwise._ARITHMETIC if "bitwise" not in name and "shift" not in name
    ]
    binary = {
        "atan2",
        "copysign",
        "fmax",
        "fmin",
        "fmod",
        "hypot",
        "maximum",
        "minimum",
        "mul",
        "remainder",
    }
    inside = {
        "acos": unit,
        "asin": unit,
        "atanh": unit,
        "erfinv": unit,
        "digamma": positive,
        "tan": unit,
    }
    ops = {name: getattr(torch.ops.aten, name) for name in names}
    return {
        name: op(x, positive) if name in binary else op(inside.get(name, x))
        for name, op in ops.items()
    }


def promotion(x, n):
    return (
        n / 2, n * 0.5, n + x, n // -3, n % -3, n.fmod(3), n ** 2, 2 ** x, x ** 3, x.abs() ** 1.5,
        torch.div(n, -2, rounding_mode="trunc"), torch.div(x, 0.3, rounding_mode="floor"),
        torch.add(x, n, alpha=2), 1 - x, n > 0.5, n == x.round(), x.half() > 0.1, n << 33, n >> 1,
        n & 6 | n ^ 3, ~n, ~(n > 0), (n > 0) + (x > 0), (n > 0) * (x > 0), x.long(), x.bool(),
        torch.logical_xor(x, n), torch.where(n > 0, x, n), x.masked_fill(n > 0, -torch.inf),
        x.clamp(-0.2), n.clamp(max=1.5), x.clamp(x.flip(0), x.abs() + 9), x.log().isnan(), n.sum(),
        (n > 0).sum(0),
    )  # fmt: skip


def activations(x, n):
    return (
        F.gelu(x), F.gelu(x, approximate="tanh"), F.elu(x, 0.7), F.selu(x), F.leaky_relu(x, 0.2),
        F.hardtanh(x), F.relu6(x * 9), F.softplus(x), F.mish(x), F.hardswish(x), F.glu(x),
        x.softmax(1), x.log_softmax(0), F.normalize(x), x.nan_to_num(), x.logsumexp(-1),
    )  # fmt: skip


def rearranging(x, n):
    written = x.clone()
    written[:, 1] = 7
    written[1:, ::2] = x[:1, ::2] * 2
    written[0, 1:3, -2:] += 1
    return (
        written, x.permute(2, 0, 1).reshape(-1, 4), x[None, -1, 1:-1:2, 9:],
        x[:, :1].expand(-1, 5, -1), x.repeat(2, 1, 1, 2), x.flip(0, 2), x.roll(2, 1),
        torch.cat([x, n, torch.empty(0)], 1), torch.stack(x.unbind(1), -1), x.split([1, 5], -1),
        x.chunk(3, 1), x.tril(), x.diagonal(1, 1, 2), F.pad(x, (1, -2, 0, 3), value=2.5),
        F.pad(x, (2, 1), "reflect"), F.pad(x, (2, 1), "replicate"), x.unfold(2, 3, 2),
        x.as_strided((3, 3), (2, 5), 1), x.squeeze(), x.repeat_interleave(2, 1),
        torch.view_as_real(torch.view_as_complex(x.reshape(-1, 2)) * 1j), torch.arange(1, 2, 0.25),
        torch.arange(9, 0, -2), torch.full((2,), 3), torch.eye(3), torch.ones_like(n),
        torch.linspace(0, 1, 5),
    )  # fmt: skip


def indexing(x, n):
    where, rows = n.abs() % 4, torch.tensor([3, 0, 3])
    masked = x.clone()
    masked[n > 0] = 0
    unique = torch.arange(3, -1, -1)[None, :, None].expand(2, 4, 5)
    reduced = [
        x.scatter_reduce(1, where, x, how, include_self=own)
        for how in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    ]
    return (
        masked, reduced, F.embedding(where, x[0]), x[:, rows], x[rows % 2, :, -rows],
        x.index_select(1, rows), x.gather(1, where[:1, :, :3]), x.scatter(1, unique, x * 2),
        x.scatter(1, where, 1.5), x.scatter_add(1, where, x),
        x.index_add(1, rows, x[:, :3], alpha=2), F.one_hot(where, 4),
        x.index_put((rows % 2,), x[0], accumulate=True), x.index_copy(1, rows[:2], x[:, :2]),
    )  # fmt: skip


def reducing(x, n):
    return (
        x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.mean(), x.prod(1), x.amax((1, 2)),
        x.amin(), x.max(), x.max(1), x.min(-1, keepdim=True), x.argmax(), x.argmin(1),
        (n > 0).any(1), (n > -9).all(), x.var(1), x.std(), x.var((0, 1), correction=0), x.norm(),
        x.norm(1, 2), x.cumsum(1), n.cumsum(-1), x.cumprod(0), x.sort(1),
        n.sort(descending=True, stable=True), x.topk(2, 1), x.topk(3, largest=False),
        x[0, 0, 0].sum(0), torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    )  # fmt: skip


def layers(x, n):
    image = torch.cat([x, x.cos(), x * x], 0).reshape(1, 4, 6, 6)
    kernel, vector = image.reshape(4, 4, 3, 3), x[0, :, 0]
    return (
        x @ x.mT, F.linear(x, x[0], vector), torch.addmm(vector, x[0], x[1].T, beta=2, alpha=3),
        torch.einsum("abc,adc->bd", x, x), F.conv1d(x, kernel[..., 0], vector, padding=1),
        F.conv2d(image, kernel[:, :2], vector, (2, 1), (1, 2), (1, 2), 2),
        F.conv_transpose2d(image, kernel[:, :2], vector, 2, 1, 1, 2),
        F.layer_norm(x, (4, 6), x[0], x[1]), F.rms_norm(x, (6,)),
        F.group_norm(image, 2, vector, vector), F.instance_norm(image),
        F.batch_norm(image, vector, vector.abs(), vector),
        F.batch_norm(image, None, None, training=True), F.max_pool2d(image, 3, 2, 1),
        F.max_pool2d(image, 2, 3, dilation=2, ceil_mode=True), F.max_pool1d(x, 2),
        F.avg_pool2d(image, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(image, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(image, (4, 1)),
        F.interpolate(image, scale_factor=2), F.interpolate(image, size=(5, 9), mode="bilinear"),
        F.interpolate(image, size=(4, 11)),
        F.interpolate(image, scale_factor=1.7, mode="bilinear", align_corners=True),
    )  # fmt: skip


def attending(x, n):
    q = torch.stack([x, x.cos(), x.sin(), -x], 1)
    allowed = (n[0, :, :4] > 0) & (torch.arange(4) != 2)[:, None]
    additive = x[0, :, :4].masked_fill(~allowed, -torch.inf)
    return (
        sdpa(q, q, q, allowed), sdpa(q, q, q, additive, scale=0.3), sdpa(x, x, x[..., :2]),
        sdpa(q, q[:, :2], q[:, 2:], is_causal=True, enable_gqa=True),
        sdpa(q[:, :, :2], q, q, is_causal=True),
    )  # fmt: skip


def beyond_core(x, n):
    edges = x.flatten()[:5].sort().values
    return (
        torch.polar(x.abs(), x), torch.complex(x, x[0]).conj() * 2, torch.fft.ifft2(x),
        torch.bucketize(x, edges), torch.searchsorted(x.sort().values, x, right=True),
        torch.diagonal_scatter(x, x[:, :, 0], 1, 1, 2), torch.addmv(x[0, :, 0], x[0], x[1, 0]),
        torch.histc(x, 5), torch.histc(n.float(), 7, -7, 7), torch.digamma(n.abs().float()),
        F.grid_sample(x[None, None], x.reshape(1, 2, 2, 4, 3), align_corners=False),
        F.embedding_bag(n[0].abs() % 4, x[0], mode="max"), x.view(torch.int32), n.view(torch.uint8),
        x.view(torch.int16).view(torch.float32),
        x.index_reduce(1, n[0, 0, :4].abs() % 4, x, "mean"),
        x.index_reduce(-1, n[0, 0].abs() % 6, -x, "amax", include_self=False),
    )  # fmt: skip


def edges(x, n):
    not_a_number = torch.where(n > 4, (x * 0) / (x * 0), x)
    return (
        (x * 500).to(torch.float8_e4m3fn).float(), (x * 1e5).to(torch.float8_e5m2).float(),
        not_a_number.topk(3).values, not_a_number.topk(3, largest=False).values,
        n.any(dim=()), n.all(dim=()), x.var(1, correction=4), x.var(correction=99),
    )  # fmt: skip


class Family(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    "family",
    [
        arithmetic,
        promotion,
        activations,
        rearranging,
        indexing,
        reducing,
        layers,
        attending,
        beyond_core,
        edges,
    ],
)
def test_rules_agree_with_eager(in_process, family):
    torch.manual_seed(0)
    x, n = torch.randn(2, 4, 6), torch.randint(-8, 9, (2, 4, 6))
    assert in_process("xla", Family(family), x, n)[0] == ("ok", None)


def test_grouped_products_agree_with_eager_in_each_layout(in_process):
    def products(rows, stack, ends):
        return (
            F.grouped_mm(rows, stack, offs=ends),
            F.grouped_mm(stack, rows.T, offs=ends),
            F.grouped_mm(rows.T, rows, offs=ends),
            F.grouped_mm(stack, stack),
        )

    torch.manual_seed(0)
    rows, stack = torch.randn(24, 16).bfloat16(), torch.randn(3, 16, 16).bfloat16()
    ends = torch.tensor([8, 8, 24], dtype=torch.int32)
    verdict, _ = in_process("xla", Family(products), rows, stack, ends, dtype="bfloat16")
    assert verdict == ("ok", None)


def test_batch_norm_in_training_updates_its_statistics(in_process):
    assert in_process("xla", nn.BatchNorm2d(3), torch.randn(2, 3, 4, 4))[0] == ("ok", None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "block", [b for b in crosspath.list_models() if not b.preset_of], ids=lambda b: b.name
)
def test_every_reference_block_lowers(in_process, block, dtype):
    torch.manual_seed(0)
    module, args = importlib.import_module(block.module).build(
        **{"dim": 64} if "dim" in block.sizes else {}
    )
    cast = getattr(torch, dtype)
    args = [x.to(cast) if x.is_floating_point() else x for x in args]
    assert in_process("xla", module.to(cast), *args, dtype=dtype)[0] == ("ok", None)
