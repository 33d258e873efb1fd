"""Kernel time of a Llama-3-8B layer written by hand in JAX, decoding or training, in bfloat16.

Set it against `kernel_ms` of xla's row in `crosspath run decode-8b` or `run llama-8b --train`.
"""

import argparse
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import torch
from by_hand import kernel_ms

DIM, HEAD, KV_HEADS, HIDDEN, SEQ = 4096, 128, 8, 14336, 2048
SHAPES = {
    "q": (DIM, DIM),
    "o": (DIM, DIM),
    "k": (KV_HEADS * HEAD, DIM),
    "v": (KV_HEADS * HEAD, DIM),
}
SHAPES |= {"gate": (HIDDEN, DIM), "up": (HIDDEN, DIM), "down": (DIM, HIDDEN)}
SHAPES |= {"norm1": (DIM,), "norm2": (DIM,)}
RANDOM = numpy.random.default_rng(0)


def noise(*shape: int, scale: float = 1.0) -> Any:
    return jnp.asarray((scale * RANDOM.standard_normal(shape, "float32")).astype(jnp.bfloat16))


def norm(x: Any, gain: Any) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * gain).astype(x.dtype)


def layer(w: dict[str, Any], x: Any, cos: Any, sin: Any, attend: Any) -> Any:
    def turn(t: Any) -> Any:
        low, high = jnp.split(t, 2, -1)
        return t * cos[..., None, :] + jnp.concatenate((-high, low), -1) * sin[..., None, :]

    h = norm(x, w["norm1"])
    q, k, v = ((h @ w[name].T).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    x = x + attend(turn(q), turn(k), v).reshape(x.shape) @ w["o"].T
    h = norm(x, w["norm2"])
    return x + (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T


def training(weights: dict[str, Any], kernel: str) -> Any:
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation=kernel)

    @jax.jit
    def step(weights: Any, x: Any, cos: Any, sin: Any, seed: Any) -> Any:
        output, backward = jax.vjp(lambda w: layer(w, x, cos, sin, attend), weights)
        return output, backward(seed)

    inputs = noise(1, SEQ, DIM), noise(SEQ, HEAD), noise(SEQ, HEAD), noise(1, SEQ, DIM)
    return lambda: jax.block_until_ready(step(weights, *inputs))


def decoding(weights: dict[str, Any], kernel: str) -> Any:
    @partial(jax.jit, donate_argnames="cache")
    def step(weights: Any, x: Any, cos: Any, sin: Any, position: Any, cache: Any) -> Any:
        def attend(q: Any, k: Any, v: Any) -> Any:
            cache[:] = (
                old.at[:, position].set(new) for old, new in zip(cache, (k, v), strict=True)
            )
            return jax.nn.dot_product_attention(
                q, *cache, key_value_seq_lengths=position + 1, implementation=kernel
            )

        return layer(weights, x, cos[position], sin[position], attend), cache

    inputs = noise(1, 1, DIM), noise(SEQ, HEAD), noise(SEQ, HEAD), jnp.array([SEQ - 1])
    cache = [noise(1, SEQ, KV_HEADS, HEAD) for _ in range(2)]

    def call() -> None:
        cache[:] = jax.block_until_ready(step(weights, *inputs, cache))[1]

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=("decode", "train"))
    flags = parser.parse_args()
    torch.cuda.init()  # its profiler times the kernels
    weights = {name: noise(*shape, scale=0.01) for name, shape in SHAPES.items()}
    for kernel in ("cudnn", "xla"):
        call = (decoding if flags.workload == "decode" else training)(weights, kernel)
        for _ in range(5):
            call()
        print(f"{flags.workload}, {kernel} attention: {kernel_ms(call):.4f} ms in kernels")


if __name__ == "__main__":
    main()
