"""Kernel time of the 8B layer with no vendor library, done by hand on a GPU in bfloat16.

Set it against `kernel_ms` of `crosspath run llama-8b --paths inductor:triton-only`.
"""

from statistics import median
from unittest import mock

import torch
from by_hand import Layer, calls_ms, kernel_ms
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

DIM, HEAD, SEQ = 4096, 128, 2048


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        layer = Layer(DIM, HEAD).eval().bfloat16()
        angles = 6.28 * torch.rand(SEQ, HEAD)
        inputs = [t.bfloat16() for t in (torch.randn(1, SEQ, DIM), angles.cos(), angles.sin())]
    causal = create_block_mask(lambda b, h, query, key: query >= key, None, None, SEQ, SEQ)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: bool) -> torch.Tensor:
        return flex_attention(q, k, v, block_mask=causal, enable_gqa=True)

    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(layer, options=options)

    def call() -> None:
        compiled(*inputs)
        torch.cuda.synchronize()

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attend):
        print(f"latency {median(calls_ms(call)):.3f} ms, {kernel_ms(call):.3f} ms in kernels")


if __name__ == "__main__":
    main()
