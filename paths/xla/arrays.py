"""Tensors and dtypes between torch and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy
import torch

from crosspath.base.errors import Unsupported, first_line

# JAX would narrow int64 and float64 without a word. The lowering keeps every other dtype as it is.
jax.config.update("jax_enable_x64", True)


def platform_of(device: torch.device) -> str:
    """JAX's name for it."""
    if device.type == "cuda" and torch.version.hip:
        return "rocm"
    return "oneapi" if device.type == "xpu" else device.type


def jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def to_jax(tensor: torch.Tensor, device: Any) -> jax.Array:
    """A copy in JAX's own memory, which torch's in-place ops cannot reach."""
    host = tensor.detach().cpu().resolve_conj().contiguous()
    raw = host.as_strided([host.numel()], [1]).view(torch.uint8).numpy()
    array = raw.view(jax_dtype(tensor.dtype)).reshape(host.shape)
    return jax.device_put(array.copy() if device.platform == "cpu" else array, device)


def to_torch(array: jax.Array) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    raw = numpy.array(array).reshape(-1).view(numpy.uint8)
    return torch.from_numpy(raw).view(dtype).reshape(array.shape)


def find_device(device: torch.device) -> Any:
    platform = platform_of(device)
    try:
        return jax.devices(platform)[device.index or 0]
    except (RuntimeError, IndexError, AssertionError) as error:
        fix = (
            "run `pip install 'jax[cuda13]'`, or jax[cuda12] to match your torch"
            if platform == "cuda"
            else f"install JAX's plug-in for {platform}"
        )
        raise Unsupported(f"JAX cannot use {device} ({first_line(error)}); {fix}") from error
