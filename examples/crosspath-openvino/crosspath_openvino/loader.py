"""Runs model.xml. It needs openvino and numpy.

model = load()
outputs = model(...)  # NumPy arrays in, by position or name; a dict of them out
"""

import os
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import numpy as np
import openvino

from crosspath.paths.standalone import ExportedModel


class Model(ExportedModel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.compiled = openvino.compile_model(folder / "model.xml", "CPU", self.settings)
        self.reset()

    def load_state(self) -> None:
        with np.load(self.folder / "state.npz") as arrays:
            self.state = dict(arrays)

    def as_input(self, name: str, value: Any) -> np.ndarray:
        return np.asarray(value, order="C")

    def run(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        updates = self.manifest["updates"]
        # A request of its own, so that threads can call a model that has no state.
        request = self.compiled.create_infer_request()
        results = request.infer([*given.values(), *self.state.values()]).to_tuple()
        outputs = dict(zip([*self.outputs, *updates.values()], results, strict=True))
        self.state = {name: outputs.pop(updates[name]) for name in self.state}
        return outputs


def from_numpy(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.astype(dtype)


def to_numpy(value: np.ndarray) -> np.ndarray:
    return value


def load() -> Model:
    return Model(Path(__file__).parent)
