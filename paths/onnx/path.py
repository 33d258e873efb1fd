"""ONNX Runtime."""

import onnxscript.optimizer  # noqa: F401  (loaded now, so that it is not counted as compiling)

from crosspath.paths.contract import (
    Compiled,
    Target,
    Workload,
)
from crosspath.paths.onnx.blame import repro, stages
from crosspath.paths.onnx.providers import probe
from crosspath.paths.onnx.replayed import Replayed
from crosspath.paths.onnx.session import Onnx

__all__ = ["prepare", "probe", "repro", "stages"]

CAPABILITIES = {
    "compiler": "onnx",
    "packages": ("onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "onnxruntime-ep-webgpu"),
    "uses_torch_export": True,
    "one_graph": True,
    "trains": False,
    "more_variants": "any",
    "no_ranks": "standard ONNX has no collective ops, so it cannot take --ranks",
    "compile_effort": 3,
    "weight_copies": 3,
    "export_kind": "stand-alone",
}
VARIANTS = {
    "onnx": {
        "summary": "ONNX Runtime, on the exported graph",
        "default_on": ("cpu", "cuda"),
        "generates_on": ("cpu", "cuda"),
        "tune_order": 3,
        "probes": {"cpu": "Run `pip install onnxruntime onnxscript`.", "cuda": ""},
        "strategy": "static",
    },
    "onnx:dynamic": {
        "summary": "one graph, with dynamic dimensions",
        "strategy": "dynamic",
        "shapes_only": True,
    },
}


def prepare(workload: Workload, target: Target) -> Compiled:
    return (Replayed if target.variant_options.get("cuda_graph") else Onnx)(workload, target)
