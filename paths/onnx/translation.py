"""From an exported program to an ONNX file."""

import re
from collections import defaultdict
from pathlib import Path

import onnx
import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from crosspath.base.errors import PathError, first_line
from crosspath.capture.internals.fx_ops import all_nodes
from crosspath.capture.internals.names import OpOverload
from crosspath.paths.contract import Unsupported
from crosspath.paths.export.flatten import list_ops, source_of
from crosspath.paths.onnx import custom_ops
from crosspath.paths.onnx.custom_ops import TRANSLATIONS

LATEST_OPSET = 23
# Their kernels copy the data to the output first, unless both are the same buffer.
_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")


def input_name(position: int) -> str:
    return f"input_{position}"


def on_cpu(program: ExportedProgram, autocast: bool) -> ExportedProgram:
    """On a GPU, torch turns some ops into CUDA's own, for which ONNX has no translation."""
    if autocast:  # writes its casts into the graph, while they still follow the GPU's rules
        program = program.run_decompositions({})
    return move_to_device_pass(program, "cpu")


def needs_our_translations(program: ExportedProgram) -> bool:
    ours = TRANSLATIONS | custom_ops.translations_for(program)
    return any(node.target in ours for node in all_nodes(program.graph_module))


def write_onnx(program: ExportedProgram, opset: int, file: Path) -> None:
    names = [input_name(i) for i in range(len(program.graph_signature.user_inputs))]
    try:
        translated = torch.onnx.export(
            program,
            dynamo=True,
            custom_translation_table=TRANSLATIONS | custom_ops.translations_for(program),
            opset_version=opset,
            input_names=names,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise _explain(error, program) from error
    assert translated is not None
    translated.save(file, external_data=True)  # one protobuf cannot pass 2 GB


def _explain(error: BaseException, program: ExportedProgram) -> Exception:
    while error.__cause__:
        error = error.__cause__
    untranslated = re.search(r"No ONNX function found for <\w+\(op='([\w.]+)'", str(error))
    if not untranslated:
        return PathError(f"the ONNX exporter raised {type(error).__name__}: {first_line(error)}")
    # The exporter stops at the first; no op from outside PyTorch has a translation either.
    sites: dict[str, list[str | None]] = defaultdict(list, {untranslated[1].replace(".", "::"): []})
    for node in program.graph.nodes:
        if isinstance(node.target, OpOverload):
            name = node.target.name().partition(".")[0]
            if name in sites or not name.startswith(("aten", "prims", "torchvision", "quantized")):
                sites[name].append(source_of(node))
    return Unsupported(f"ONNX has no translation for {list_ops(sites)}")


def scatters_in_place(graph: onnx.GraphProto, replaces: dict[str, str]) -> dict[str, str]:
    """Of the outputs that replace an input, those made by a scatter that alone reads that input.

    Returns each one's scatter node.
    """
    readers = defaultdict(list)
    for node in graph.node:
        for value in node.input:
            readers[value].append(node)
    has_subgraphs = any(node.op_type in ("If", "Loop", "Scan") for node in graph.node)
    return {
        output: node.name
        for output, replaced in replaces.items()
        for node in readers[replaced]
        if len(readers[replaced]) == 1 and not has_subgraphs
        if node.op_type in _SCATTERS and (node.input[0], node.output[0]) == (replaced, output)
    }
