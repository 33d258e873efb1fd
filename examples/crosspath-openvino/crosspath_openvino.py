"""OpenVINO as a crosspath path: `pip install .`, then `crosspath run llama --paths openvino`."""

import os
from typing import Any

# OpenVINO reports usage as it is imported, unless this is set.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import openvino
import torch

from crosspath.paths import contract


class OpenVino(contract.Compiled):
    def __init__(self, workload: contract.Workload, target: contract.Target) -> None:
        self.workload = workload
        target.enter("export")
        program = torch.export.export(workload.module, workload.inputs.args, workload.inputs.kwargs)
        self.structure = program.call_spec.out_spec
        target.enter("compile")
        # Left alone, it would use bfloat16 on a CPU that has it.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": target.threads}
        model = openvino.compile_model(openvino.convert_model(program), "CPU", settings)
        self.request = model.create_infer_request()

    def bind(self, inputs: contract.Inputs) -> Any:
        return [tensor.contiguous().numpy() for tensor in inputs.tensors()]

    def call(self, bound: Any) -> Any:
        return self.request.infer(bound, share_inputs=True, share_outputs=True)

    def read(self, raw: Any) -> contract.Outcome:
        output = self.structure.unflatten([torch.from_numpy(array) for array in raw.to_tuple()])
        return contract.to_outcome(self.workload.observe(output, self.workload.inputs))

    def reset(self) -> None:
        """It takes no model with state."""


def prepare(workload: contract.Workload, target: contract.Target) -> contract.Compiled:
    has_state = workload.effects.state or workload.effects.inputs or workload.train
    if target.device.type != "cpu" or target.dtype != "float32" or has_state:
        raise contract.Unsupported("this takes stateless float32 inference on the CPU")
    return OpenVino(workload, target)
