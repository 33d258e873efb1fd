"""Runs model.pt2. It needs numpy, and the torch and the kind of device that manifest.json names.

from loader import load
model = load()
outputs = model(...)  # tensors in, by position or name; a dict of them out
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._inductor import aoti_load_package

MANIFEST = json.loads(Path(__file__).with_name("manifest.json").read_text(encoding="utf-8"))


class Model:
    def __init__(self, folder: Path) -> None:
        self.folder, self.package = folder, aoti_load_package(str(folder / "model.pt2"))
        self.device = torch.empty(0, device=MANIFEST["device"]).device
        self.inputs = {
            p["name"]: (getattr(torch, p["dtype"]), p["shape"]) for p in MANIFEST["inputs"]
        }
        self.outputs = [port["name"] for port in MANIFEST["outputs"]]
        self.changed = {k: v for k, v in MANIFEST["updates"].items() if k in self.inputs}
        # The package calls some of torch's own kernels, which read these.
        if self.device.type == "cpu":
            torch.set_num_threads(MANIFEST["settings"]["threads"])
        torch.backends.cudnn.allow_tf32 = tf32 = MANIFEST["settings"]["tf32"]
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        self.reset()

    def reset(self) -> None:
        """Back to the state before the first call."""
        with np.load(self.folder / "state.npz") as arrays:
            ports = MANIFEST["state"]
            self.state = {p["name"]: from_numpy(arrays[p["name"]], p["dtype"]) for p in ports}

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        given = dict(zip(self.inputs, args, strict=False), **kwargs)
        if given.keys() != self.inputs.keys() or len(args) + len(kwargs) != len(given):
            raise TypeError(f"the inputs are {', '.join(self.inputs)}")
        given = {name: self.checked(name, given[name]) for name in self.inputs}
        outputs = self.package(*given.values(), *self.state.values())
        changed = {update: given[name] for name, update in self.changed.items()}
        return dict(zip(self.outputs, outputs, strict=True)) | changed

    def checked(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """The package checks nothing itself, and would read past the end of a tensor."""
        dtype, shape = self.inputs[name]
        fits = x.ndim == len(shape) and all(
            n in (None, m) for n, m in zip(shape, x.shape, strict=True)
        )
        if not fits or x.dtype != dtype or x.device != self.device:
            raise ValueError(f"{name} must be {dtype} of shape {shape} on {self.device}")
        return x.contiguous()


def from_numpy(array: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.tensor(array, dtype=getattr(torch, dtype), device=MANIFEST["device"])


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def load() -> Model:
    return Model(Path(__file__).parent)
