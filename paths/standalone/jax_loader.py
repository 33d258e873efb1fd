"""Runs model.jax. It needs jax, numpy and flatbuffers, and turns on JAX's 64-bit types.

from loader import load
model = load()
outputs = model(...)  # arrays in, by position or name; a dict of them out
"""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)
MANIFEST = json.loads(Path(__file__).with_name("manifest.json").read_text(encoding="utf-8"))


class Model:
    def __init__(self, folder: Path) -> None:
        module = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
        with np.load(folder / "weights.npz") as raw:
            self.weights = [
                on_device(raw[f"arr_{index}"].view(form.dtype).reshape(form.shape))
                for index, form in enumerate(module.in_avals[: len(raw)])
            ]
        options = MANIFEST["settings"]["compiler_options"] or None
        # It compiles once for each shape. Donating the state lets it be updated where it lies.
        self.function = jax.jit(module.call, donate_argnums=2, compiler_options=options)
        self.folder, self.inputs = folder, [port["name"] for port in MANIFEST["inputs"]]
        self.outputs = [*(p["name"] for p in MANIFEST["outputs"]), *MANIFEST["updates"].values()]
        self.reset()

    def reset(self) -> None:
        """Back to the state before the first call."""
        with np.load(self.folder / "state.npz") as arrays:
            ports = MANIFEST["state"]
            self.state = {p["name"]: from_numpy(arrays[p["name"]], p["dtype"]) for p in ports}

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        given = dict(zip(self.inputs, args, strict=False), **kwargs)
        if given.keys() != set(self.inputs) or len(args) + len(kwargs) != len(given):
            raise TypeError(f"the inputs are {', '.join(self.inputs)}")
        inputs = [given[name] for name in self.inputs]
        results = self.function(self.weights, inputs, list(self.state.values()))
        outputs = dict(zip(self.outputs, results, strict=True))
        self.state = {name: outputs.pop(MANIFEST["updates"][name]) for name in self.state}
        return outputs


def on_device(array: np.ndarray) -> jax.Array:
    platform, _, index = MANIFEST["device"].partition(":")
    return jax.device_put(
        array, jax.devices("cpu" if platform == "cpu" else "gpu")[int(index or 0)]
    )


def from_numpy(array: np.ndarray, dtype: str) -> jax.Array:
    return on_device(array.astype(jnp.dtype(dtype)))


def to_numpy(array: jax.Array) -> np.ndarray:
    return np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)


def load() -> Model:
    return Model(Path(__file__).parent)
