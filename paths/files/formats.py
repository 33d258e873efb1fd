"""Each kind of file, as a function from named tensors to named tensors."""

import json
import runpy
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crosspath.base.errors import Unsupported, UnsupportedDtype
from crosspath.capture.internals import aot
from crosspath.models.workload.tree import form, leaves
from crosspath.paths.contract import Target
from crosspath.paths.io_spec import output_name
from crosspath.paths.standalone.unpacked import leaving_no_weights


class ModelFile(ABC):
    # None for an input that the file has no name for.
    inputs: Sequence[str | None]
    # How it is run.
    note: str

    def state(self) -> list[Tensor] | None:
        """None if the file does not say what it carries from call to call."""
        return None

    def bind(self, given: dict[str, Any]) -> Any:
        """`given` is in the order of `inputs`."""
        return given

    @abstractmethod
    def call(self, bound: Any) -> Any: ...

    def read(self, raw: Any) -> dict[str, Tensor]:
        found = leaves(raw, "output")
        return {output_name(name): leaf for name, leaf in found if isinstance(leaf, Tensor)}

    def reset(self) -> None:
        return


def open_file(file: Path, target: Target) -> ModelFile:
    if file.is_dir():
        return _Folder(file, target)
    if file.suffix.lower() == ".onnx":
        return _Onnx(file, target)
    with zipfile.ZipFile(file) as archive:
        is_compiled = any("/data/aotinductor/" in name for name in archive.namelist())
    return (_Package if is_compiled else _Program)(file, target)


class _Onnx(ModelFile):
    def __init__(self, file: Path, target: Target) -> None:
        import onnxruntime as ort

        from crosspath.paths.onnx.options import OnnxOptions
        from crosspath.paths.onnx.providers import choose_provider

        self._provider, options = choose_provider(replace(target, variant="")), ort.SessionOptions()
        OnnxOptions().apply(options, target.threads)
        self._session = session = self._provider.open(file, options)
        self.inputs = [port.name for port in session.get_inputs()]
        self._outputs = [port.name for port in session.get_outputs()]
        self.note = f"ONNX Runtime runs it, on {self._provider.name}"

    def bind(self, given: dict[str, Any]) -> Any:
        session, binding = self._session, self._session.io_binding()
        ports = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
        values = []
        for (port, memory), tensor in zip(ports, given.values(), strict=True):
            values.append(self._provider.upload(torch.as_tensor(tensor), memory))
            sizes = zip(port.shape, values[-1].shape(), strict=False)
            takes = f"the file takes {port.name} as {port.type}{port.shape}, not {form(tensor)}"
            if values[-1].data_type() != port.type:
                raise UnsupportedDtype(takes)
            if any(isinstance(fixed, int) and fixed != size for fixed, size in sizes):
                raise Unsupported(takes)
            binding.bind_ortvalue_input(port.name, values[-1])
        return binding, values

    def call(self, bound: Any) -> Any:
        binding, _ = bound
        for name in self._outputs:  # anew, since a size may depend on the values
            binding.bind_output(name, self._provider.device_type, self._provider.device_id)
        self._session.run_with_iobinding(binding)
        self._provider.wait(binding)
        return binding

    def read(self, raw: Any) -> dict[str, Tensor]:
        return dict(zip(self._outputs, self._provider.download(raw), strict=True))


class _Program(ModelFile):
    note = "it is a program of torch.export, whose ops run in eager"

    def __init__(self, file: Path, target: Target) -> None:
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(torch.export.load(file), str(target.device))
        signature = program.module_call_graph[0].signature
        assert signature
        self._module, self._target = program.module(), target
        self._positional, keywords = _arguments(signature.in_spec)
        names = signature.forward_arg_names or [None] * self._positional
        self.inputs = [*names[: self._positional], *keywords]

    def call(self, bound: Any) -> Any:
        args = list(bound.values())[: self._positional]
        output = self._module(*args, **dict(list(bound.items())[self._positional :]))
        if self._target.on_gpu:
            torch.accelerator.synchronize()
        return output


class _Package(_Program):
    note = "it is an AOTInductor package, whose positional inputs have no names"

    def __init__(self, file: Path, target: Target) -> None:
        self._target = target
        with leaving_no_weights():
            self._module = aot.load_checked_package(file, target.device.index)
        self._positional, keywords = _arguments(aot.input_tree(self._module))
        self.inputs = [*[None] * self._positional, *keywords]


def _arguments(tree: Any) -> tuple[int, list[str]]:
    args, kwargs = tree.unflatten([None] * tree.num_leaves)
    return len(args), list(kwargs)


class _Folder(ModelFile):
    """A stand-alone export, through its own loader."""

    note = "its loader's checks and copies are timed too"

    def __init__(self, folder: Path, target: Target) -> None:
        self._manifest = manifest = read_manifest(folder)
        if torch.device(manifest["device"]).type != target.device.type:
            raise Unsupported(f"it was exported for --device {manifest['device']}")
        self._loader = runpy.run_path(str(folder / "loader.py"))
        self._model, self._target = self._loader["load"](), target
        self.inputs = [port["name"] for port in manifest["inputs"]]

    def bind(self, given: dict[str, Any]) -> Any:
        bound = {}
        for port, tensor in zip(self._manifest["inputs"], given.values(), strict=True):
            if tensor.dtype != getattr(torch, port["dtype"]):
                raise UnsupportedDtype(f"it takes {port['name']} as {port['dtype']}")
            array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
            bound[port["name"]] = self._loader["from_numpy"](array, port["dtype"])
        return bound

    def call(self, bound: Any) -> Any:
        try:
            outputs = self._model(**bound)
        except ValueError as error:
            raise Unsupported(f"its loader refuses: {error}") from error
        for value in outputs.values():
            getattr(value, "block_until_ready", lambda: None)()
        if self._target.on_gpu:
            torch.accelerator.synchronize()
        return outputs

    def read(self, raw: Any) -> dict[str, Tensor]:
        manifest, values = self._manifest, raw | self._model.state
        ports = (*manifest["inputs"], *manifest["outputs"], *manifest["state"])
        dtypes = {port["name"]: getattr(torch, port["dtype"]) for port in ports}
        dtypes |= {update: dtypes[name] for name, update in manifest["updates"].items()}
        to_numpy = self._loader["to_numpy"]
        return {name: torch.tensor(to_numpy(x), dtype=dtypes[name]) for name, x in values.items()}

    def state(self) -> list[Tensor]:
        return list(self.read({}).values())

    def reset(self) -> None:
        self._model.reset()


def read_manifest(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
