"""Runs model.jax. It needs jax, numpy and flatbuffers.

from loader import load
model = load()
outputs = model(...)  # arrays in, by position or name; a dict of them out
"""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crosspath.paths.standalone.exported_model import ExportedModel


class Model(ExportedModel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with jax.enable_x64(True):
            module = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
        with np.load(folder / "weights.npz") as raw:
            self.weights = [
                on_device(raw[f"arr_{index}"].view(form.dtype).reshape(form.shape))
                for index, form in enumerate(module.in_avals[: len(raw)])
            ]
        options = self.settings["compiler_options"] or None
        # It compiles once for each shape. Donating the state lets it be updated where it lies.
        self.function = jax.jit(module.call, donate_argnums=2, compiler_options=options)
        self.outputs += self.manifest["updates"].values()
        self.reset()

    def load_state(self) -> None:
        with np.load(self.folder / "state.npz") as arrays:
            io_spec = self.manifest["state"]
            self.state = {p["name"]: from_numpy(arrays[p["name"]], p["dtype"]) for p in io_spec}

    def as_input(self, name: str, value: Any) -> Any:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        # Unless it is told otherwise, JAX gives its users no wider integers.
        if (array.dtype, self.inputs[name]["dtype"]) == (np.int32, "int64"):
            with jax.enable_x64(True):
                return array.astype(np.int64)
        return array

    def run(self, given: dict[str, Any]) -> dict[str, jax.Array]:
        with jax.enable_x64(True):
            results = self.function(self.weights, list(given.values()), list(self.state.values()))
        outputs = dict(zip(self.outputs, results, strict=True))
        self.state = {name: outputs.pop(self.manifest["updates"][name]) for name in self.state}
        return outputs


@functools.cache
def device() -> Any:
    manifest = json.loads(Path(__file__).with_name("manifest.json").read_text(encoding="utf-8"))
    index = manifest["device"].partition(":")[2]
    return jax.devices(manifest["settings"]["platform"])[int(index or 0)]


def on_device(array: np.ndarray) -> jax.Array:
    with jax.enable_x64(True):
        return jax.device_put(array, device())


def from_numpy(array: np.ndarray, dtype: str) -> jax.Array:
    return on_device(array.astype(jnp.dtype(dtype)))


def to_numpy(array: jax.Array) -> np.ndarray:
    return np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)


def load() -> Model:
    return Model(Path(__file__).parent)
