"""OpenVINO as a crosspath path: `pip install .`, and every command has it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# OpenVINO reports usage as it is imported, unless this is set.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import openvino
import torch

from crosspath.paths import contract
from crosspath.paths.export import GraphCompiled, graph_stage

CAPABILITIES = {
    "packages": ("openvino",),
    "takes_compile_options": False,
    "uses_torch_export": True,
    "one_graph": True,
    "trains": False,
    "export_kind": "stand-alone",
    "weight_copies": 3,
}
VARIANTS = {
    "openvino": {
        "summary": "OpenVINO on the CPU, on the exported graph",
        "default_on": ("cpu",),
        "generates_on": ("cpu",),
        "tune_order": 3,
        "strategy": "static",
        "probes": {"cpu": "Run `pip install openvino`."},
    },
    "openvino:dynamic": {
        "summary": "one graph, with dynamic dimensions",
        "strategy": "dynamic",
        "shapes_only": True,
    },
}
KNOBS = (
    "threads",
    # It has a bfloat16 of its own, in place of the cast that other paths share.
    {
        "name": "bfloat16",
        "effort": 0,
        "transforms": {},
        "options": {"INFERENCE_PRECISION_HINT": "bf16"},
    },
)
# Left alone, it would use bfloat16 on a CPU that has it.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32"}


class OpenVino(GraphCompiled):
    def __init__(self, workload: contract.Workload, target: contract.Target) -> None:
        super().__init__(workload, target, dynamic=target.variant == "dynamic")
        target.enter("compile")
        self.model = openvino.convert_model(self.graph.program)
        # Converting the program can assume more of its sizes.
        self.graph.shapes.read_guards()
        self.settings = (
            SETTINGS | {"INFERENCE_NUM_THREADS": target.threads} | target.variant_options
        )
        compiled = openvino.compile_model(self.model, "CPU", self.settings)
        self.request = compiled.create_infer_request()

    def run(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        arrays = [tensor.contiguous().numpy() for tensor in tensors]
        return [torch.from_numpy(array) for array in self.request.infer(arrays).to_tuple()]

    def export(self, folder: Path, io_spec: contract.IOSpec) -> contract.Package:
        openvino.save_model(self.model, folder / "model.xml", compress_to_fp16=False)
        loader = Path(__file__).with_name("loader.py")
        return self.graph.package("openvino", loader, self.settings, without=("torch",))


def prepare(workload: contract.Workload, target: contract.Target) -> contract.Compiled:
    if target.on_gpu or target.dtype != "float32" or workload.train:
        raise contract.Unsupported("this path takes float32 inference on the CPU")
    return OpenVino(workload, target)


def probe(device: str) -> str:
    processor = openvino.Core().get_property("CPU", "FULL_DEVICE_NAME")
    return f"openvino {openvino.__version__}, {processor.strip()}"


def stages(details: dict[str, Any]) -> contract.Stages:
    def decomposed(program: Any, given: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return program.run_decompositions({}).module()(*given)

    return contract.Stages([graph_stage("torch.export", decomposed)], "OpenVINO")


def repro(
    workload: contract.Workload, target: contract.Target, details: dict[str, Any]
) -> contract.Repro:
    lines = [
        "converted = openvino.convert_model(torch.export.export(model, inputs))",
        f"run = openvino.compile_model(converted, 'CPU', {SETTINGS})",
        "return [torch.from_numpy(x) for x in run([x.numpy() for x in inputs]).to_tuple()]",
    ]
    opting_out = "os.environ.setdefault('OPENVINO_TELEMETRY_OPTOUT', '1')"
    return contract.Repro(lines, ["import os", opting_out, "import openvino"], ["openvino"])
