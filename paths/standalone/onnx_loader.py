"""Runs model.onnx. It needs onnxruntime and numpy.

from loader import load
model = load()
outputs = model(...)  # NumPy arrays in, by position or name; a dict of them out
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

# Its official builds report usage unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

from crosspath.paths.standalone.exported_model import ExportedModel
from crosspath.paths.standalone.onnx_threads import onnx_threads


class Model(ExportedModel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.session = open_session(folder / "model.onnx", self.settings)
        updates = self.manifest["updates"]
        self.carried = {name: updates[name] for name in updates if name not in self.inputs}
        self.outputs += [updates[name] for name in updates if name in self.inputs]
        self.graphs: dict[Any, Any] = {}
        self.reset()

    def load_state(self) -> None:
        with np.load(self.folder / "state.npz") as arrays:
            self.state = {name: self.on_device(array) for name, array in arrays.items()}
            # A new value is written to its spare, and the two then trade places.
            self.spares = {
                name: self.state[name] if name in self.settings["in_place"] else self.on_device(x)
                for name, x in arrays.items()
            }

    def on_device(self, array: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(array.copy(), *self.settings["device"])

    def as_input(self, name: str, value: Any) -> np.ndarray:
        return np.asarray(value, order="C")

    def run(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        if self.settings["cuda_graph"]:
            with self.lock:
                return self.replay(given)
        if not self.state:
            return dict(zip(self.outputs, self.session.run(self.outputs, given), strict=True))
        binding = self.session.io_binding()
        for name, array in given.items():
            binding.bind_cpu_input(name, array)
        for name in self.outputs:
            binding.bind_output(name)
        for name, update in self.carried.items():
            binding.bind_ortvalue_input(name, self.state[name])
            binding.bind_ortvalue_output(update, self.spares[name])
        self.session.run_with_iobinding(binding)
        self.state, self.spares = self.spares, self.state
        return dict(zip(self.outputs, map(to_numpy, binding.get_outputs()), strict=False))

    def replay(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """A CUDA graph has its addresses written into it, so each shape has buffers of its own."""
        shapes = tuple(array.shape for array in given.values())
        if shapes not in self.graphs:
            self.graphs[shapes] = self.buffers_for(given)
        binding, inputs, outputs, options = self.graphs[shapes]
        for name, array in given.items():
            inputs[name].update_inplace(array)
        self.session.run_with_iobinding(binding, options)
        return dict(zip(self.outputs, map(to_numpy, outputs), strict=True))

    def buffers_for(self, given: dict[str, Any]) -> tuple[Any, ...]:
        binding = self.session.io_binding()
        inputs = {name: self.on_device(array) for name, array in given.items()}
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name in self.outputs:
            binding.bind_output(name, *self.settings["device"])
        self.session.run_with_iobinding(binding, as_graph(-1))  # not captured: it finds the shapes
        outputs = [self.on_device(to_numpy(value)) for value in binding.get_outputs()]
        for name, value in zip(self.outputs, outputs, strict=True):
            binding.bind_ortvalue_output(name, value)
        return binding, inputs, outputs, as_graph(len(self.graphs) + 1)


def as_graph(number: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(number))
    return options


def open_session(file: Path, settings: dict[str, Any]) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = onnx_threads(settings["threads"])
    level = getattr(ort.GraphOptimizationLevel, settings["optimization_level"])
    options.graph_optimization_level = level
    for entry in settings["session_entries"].items():
        options.add_session_config_entry(*entry)
    providers = [p if isinstance(p, str) else tuple(p) for p in settings["providers"] or ()]
    if settings["device"][0] == "cuda":
        ort.preload_dlls()  # from NVIDIA's wheels, which otherwise only torch would have loaded
    if not providers:  # WebGPU, which is a plug-in
        import onnxruntime_ep_webgpu as plugin

        if all(device.ep_name != plugin.get_ep_name() for device in ort.get_ep_devices()):
            ort.register_execution_provider_library("webgpu", plugin.get_library_path())
        devices = [d for d in ort.get_ep_devices() if d.ep_name == plugin.get_ep_name()]
        options.add_provider_for_devices(devices[:1], {})
    session = ort.InferenceSession(file, options, providers or None, enable_fallback=False)
    if session.get_providers()[0] != settings["provider"]:
        raise RuntimeError(f"{settings['provider']} did not start")
    return session


def from_numpy(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.astype(dtype)


def to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if value.device_name() in ("cpu", "cuda"):
        return value.numpy().copy()  # a later call writes to the state's memory
    # Only a plug-in's memory can be copied so.
    host = ort.OrtValue.ortvalue_from_shape_and_type(value.shape(), value.element_type())
    ort.copy_tensors([value], [host])
    return host.numpy()


def load() -> Model:
    return Model(Path(__file__).parent)
