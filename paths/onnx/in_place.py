"""Finds the state that ONNX Runtime can update where it lies."""

from collections import defaultdict

import onnx

# Their kernels copy the data to the output first, unless both are the same buffer.
_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")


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
