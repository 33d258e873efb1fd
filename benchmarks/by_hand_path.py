"""by_hand.py's own layer and compile steps as a path, so that one clock can time both sides."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import by_hand

from crosspath.paths.contract import Compiled, Inputs, Outcome, Target, Workload

_NAMES = {"norm1": "attention_norm", "norm2": "mlp_norm", "q": "query", "k": "key", "v": "value"}
_NAMES |= {"o": "out", "gate": "mlp.gate", "up": "mlp.up", "down": "mlp.down"}


class ByHand(Compiled):
    def __init__(self, workload: Workload, target: Target) -> None:
        x, cos, _ = inputs = list(workload.inputs.args)
        layer = by_hand.Layer(x.shape[-1], cos.shape[-1]).eval()
        for theirs, ours in _NAMES.items():
            layer.get_submodule(theirs).weight = workload.module.get_submodule(ours).weight
        path, _, opset = target.variant.partition("-")
        flags = Namespace(
            path=path,
            device="cpu",
            opset=int(opset or 0),
            folder=Path(tempfile.mkdtemp()),
            interleaved=True,
        )
        prepare = {"onnx": by_hand.with_onnx, "xla": by_hand.with_jax}.get(path, by_hand.with_torch)
        self._call, self._read = prepare(layer, inputs, flags)

    def bind(self, inputs: Inputs) -> None:
        """The script bound the same inputs when it compiled."""

    def call(self, bound: None) -> Any:
        return self._call()

    def read(self, raw: Any) -> Outcome:
        return {"output": self._read(raw)}

    def reset(self) -> None:
        """The layer has no state."""


def prepare(workload: Workload, target: Target) -> Compiled:
    return ByHand(workload, target)
