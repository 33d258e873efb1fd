"""Runs model.pt2. It needs numpy, and the torch and the kind of device that manifest.json names.

from loader import load
model = load()
outputs = model(...)  # tensors in, by position or name; a dict of them out
"""

import contextlib
import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch

from crosspath.paths.standalone.exported_model import ExportedModel
from crosspath.paths.standalone.tf32 import tf32
from crosspath.paths.standalone.threads import threads
from crosspath.paths.standalone.unpacked import leaving_no_weights

MANIFEST = json.loads(Path(__file__).with_name("manifest.json").read_text(encoding="utf-8"))


class Model(ExportedModel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        refuse_another_cpu(self.settings["cpu_flags"])
        self.device = torch.empty(0, device=self.manifest["device"]).device
        index = -1 if self.device.index is None else self.device.index
        # `aoti_load_package` makes this too, and then runs a C++ compiler to probe the CPU.
        open_package = torch._C._aoti.AOTIModelPackageLoader
        with leaving_no_weights():
            self.package = open_package(str(folder / "model.pt2"), "model", False, 1, index)
        self.changed = {k: v for k, v in self.manifest["updates"].items() if k in self.inputs}
        self.running = threading.Lock()
        self.reset()

    def load_state(self) -> None:
        with np.load(self.folder / "state.npz") as arrays, torch.inference_mode(False):
            io_spec = self.manifest["state"]
            self.state = {p["name"]: from_numpy(arrays[p["name"]], p["dtype"]) for p in io_spec}

    def as_input(self, name: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) or value.device != self.device:
            raise ValueError(f"{name} must be a torch tensor on {self.device}")
        return value

    def run(self, given: dict[str, Any]) -> dict[str, torch.Tensor]:
        given = {name: tensor.detach().contiguous() for name, tensor in given.items()}
        with self.running, torch.no_grad(), self.as_verified():
            results = self.package.boxed_run([*given.values(), *self.state.values()])
        # The next call would overwrite a result that lies in the state.
        held = {tensor.untyped_storage().data_ptr() for tensor in self.state.values()}
        results = [x.clone() if x.untyped_storage().data_ptr() in held else x for x in results]
        changed = {update: given[name] for name, update in self.changed.items()}
        return dict(zip(self.outputs, results, strict=True)) | changed

    def as_verified(self) -> Any:
        """The package calls some of torch's own kernels, which read the process's settings."""
        if self.device.type == "cuda":
            return tf32(self.settings["tf32"])
        most = self.settings["threads"]
        return threads(most) if most else contextlib.nullcontext()


def refuse_another_cpu(needed: list[str]) -> None:
    """An instruction that this CPU lacks would end the process."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (lacking := sorted(set(needed) - set(cpuinfo.read_text().split()))):
        raise RuntimeError(
            f"model.pt2 was compiled for a CPU with {', '.join(lacking)}, which this one lacks; "
            "export it again on this kind of machine"
        )


def from_numpy(array: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.tensor(array, dtype=getattr(torch, dtype), device=MANIFEST["device"])


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def load() -> Model:
    return Model(Path(__file__).parent)
