"""Attention that reads only the keys which its mask shows."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from crosspath.paths.contract import Inputs, Target, Workload
from crosspath.paths.inductor.path import prepare
from crosspath.paths.transforms import decode_attention
from crosspath.records.case import ModelTransforms

# Batch, heads, key heads, queries, keys, width of a head, and how many of the keys are filled.
SHAPES = [
    (1, 8, 8, 4, 192, 64, 130),
    (2, 4, 2, 1, 700, 40, 300),
    (1, 1, 1, 16, 1100, 256, 1100),
    (1, 2, 1, 3, 5, 8, 0),
]


def operands(shape, dtype, device="cpu"):
    """Strided, with holes in the mask, a query that sees nothing, and NaN in the empty places."""
    batch, heads, key_heads, queries, keys, width, filled = shape
    torch.manual_seed(0)
    query = torch.randn(batch, queries, heads, width).transpose(1, 2)
    key, value = torch.randn(2, batch, key_heads, keys, width)
    mask = (torch.rand(batch, 1, queries, keys) < 0.8) & (torch.arange(keys) < filled)
    mask[:, :, 2:3] = False
    query, key, value = (each.to(device, dtype) for each in (query, key, value))
    wide = (each.cpu().double() for each in (query, key, value))
    expected = F.scaled_dot_product_attention(*wide, mask, scale=0.2, enable_gqa=True)
    key[:, :, filled:] = value[:, :, filled:] = torch.nan
    return (query, key, value, mask.to(device), 0.2), expected


def assert_right(attend, shape, dtype, device="cpu"):
    given, expected = operands(shape, dtype, device)
    result, allowed = attend(*given), max(4 * torch.finfo(dtype).eps, 1e-5)
    assert result.dtype == dtype and result.is_contiguous()
    torch.testing.assert_close(result.cpu().double(), expected, rtol=allowed, atol=allowed)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_cpu_reads_no_empty_place(shape):
    assert_right(decode_attention.attend_to_filled, shape, torch.float32)


def test_the_triton_kernels_are_right_in_its_interpreter(project):
    script = f"""
        import runpy
        from crosspath.paths.transforms.decode_kernels import attend
        tests = runpy.run_path({__file__!r})
        for shape in tests["SHAPES"]:
            for dtype in (torch.float32, torch.float16):
                tests["assert_right"](attend, shape, dtype)
        tests = runpy.run_path({__file__.replace("decode_attention.py", "matvec.py")!r})
        for shape in tests["SHAPES"]:
            tests["assert_right"](shape, torch.float32)
    """
    command = [sys.executable, project.write("interpreted.py", script)]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_triton_kernels_are_right_on_a_gpu(shape, dtype):
    assert_right(decode_attention.attend_to_filled, shape, dtype, "cuda")


@pytest.mark.parametrize(
    "queries, changes, is_found",
    [
        (1, {}, True),
        (17, {}, False),
        (1, {"attn_mask": None}, False),
        (1, {"attn_mask": torch.zeros(1, 9)}, False),
        (1, {"dropout_p": 0.5}, False),
    ],
)
def test_only_a_few_queries_under_a_boolean_mask_count_as_decoding(queries, changes, is_found):
    query, key = torch.randn(1, 2, queries, 4), torch.randn(1, 2, 9, 4)
    with decode_attention.NoticingDecodeAttention() as noticing:
        given = {"attn_mask": torch.ones(1, 9, dtype=torch.bool)} | changes
        F.scaled_dot_product_attention(query, key, key, **given)
    assert noticing.is_found == is_found


def test_the_printed_lines_rewrite_only_the_model_that_they_compile():
    class Net(torch.nn.Module):
        def forward(self, query, key, value, mask):
            return F.scaled_dot_product_attention(query, key, value, mask, scale=0.2)

    (*args, _), expected = operands(SHAPES[0], torch.float32)
    target = Target(torch.device("cpu"), "float32", transforms=ModelTransforms(filled=True))
    compiled = prepare(Workload(Net(), Inputs(tuple(args))), target)
    names = {"torch": torch, "model": Net()}
    exec(compiled.snippet(), names)
    compiled.close()
    torch.testing.assert_close(names["fast"](*args), expected.float())
    torch.compiler.reset()
    assert torch.compile(Net())(*args).isnan().any()
