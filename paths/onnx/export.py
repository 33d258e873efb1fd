"""The ONNX file that was verified, with the model's own names on its inputs and outputs."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch.export import ExportedProgram

from crosspath.paths.contract import Target, Unsupported
from crosspath.paths.io_spec import IOSpec
from crosspath.paths.onnx.translation import LATEST_OPSET, on_cpu, write_onnx

# A protobuf ends at 2 GiB, and the nodes need some of that.
MOST_INLINE_BYTES = 2 * 10**9


def write_named_model(
    verified: Path, folder: Path, io_spec: IOSpec, in_place: list[bool], has_flags: bool
) -> dict[str, Any]:
    """`in_place` says which of the updates may be written over what they replace."""
    if any(
        port.dtype == "bfloat16" for port in (*io_spec.inputs, *io_spec.state, *io_spec.outputs)
    ):
        raise Unsupported("ONNX Runtime takes NumPy arrays, which cannot hold bfloat16")
    model = ir.load(verified)
    names = [port.name for port in (*io_spec.inputs, *io_spec.state, *io_spec.outputs)]
    names += [io_spec.flags] if has_flags else []
    values = (*model.graph.inputs, *model.graph.outputs)
    for value, name in zip(values, [*names, *io_spec.updates.values()], strict=True):
        value.name = name
    # The first renames inner values that clash. The second drops the paths of this machine.
    for rewrite in (NameFixPass(), ClearMetadataAndDocStringPass()):
        rewrite(model)
    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight is not None) > MOST_INLINE_BYTES:
        ir.save(model, folder / "model.onnx", external_data="model.onnx.data")
    else:
        ir.save(ir.external_data.load_to_model(model), folder / "model.onnx")
    state = {port.name for port in io_spec.state}
    pairs = zip(io_spec.updates, in_place, strict=True)
    return {"in_place": [name for name, is_in_place in pairs if is_in_place and name in state]}


def describe_as_onnx(program: ExportedProgram, target: Target) -> str:
    """Translates it, and runs nothing."""
    if target.device.type != "cpu":
        program = on_cpu(program, target.autocast)
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(program, LATEST_OPSET, file := Path(folder, "model.onnx"))
        nodes = onnx.load(file, load_external_data=False).graph.node
    foreign = sorted({f"{node.domain}.{node.op_type}" for node in nodes if node.domain})
    rest = f"; outside the standard: {', '.join(foreign)}" if foreign else ", all standard"
    return f"one graph of {len(nodes)} nodes at opset {LATEST_OPSET}{rest}"
