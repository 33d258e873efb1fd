"""ONNX Runtime: translating the exported graph, choosing a provider, and running."""

import os

# Workers have this already. It covers a program that imports the path itself.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Their options are the fields of `OnnxOptions`. It has no bfloat16 kernels.
KNOBS = (
    {
        "name": "fusions",
        "saves": {"launches": 0.4, "memory": 0.3},
        "options": {"transformer_fusions": True},
        "needs": ["linear-layers"],
    },
    {
        "name": "extended",
        "saves": {"compute": 0.08, "memory": 0.08},
        "effort": 0,
        "group": "level",
        "options": {"optimization_level": "extended"},
    },
    {
        "name": "basic",
        "saves": {"compute": 0.08, "memory": 0.08},
        "effort": 0,
        "group": "level",
        "options": {"optimization_level": "basic"},
    },
    {
        "name": "cuda-graph",
        "saves": {"launches": 0.9},
        "effort": 0,
        "group": "graphs",
        "per_shape": True,
        "options": {"cuda_graph": True},
        "needs": ["cuda"],
    },
    {
        "name": "nhwc",
        "saves": {"compute": 0.3, "memory": 0.3},
        "effort": 0,
        "options": {"nhwc": True},
        "needs": ["cuda", "convolutions"],
    },
    "buckets",
    "threads",
    "tf32",
    "float16",
    {"name": "int8", "effort": 0, "options": {"weight_bits": 8}, "transforms": {}},
    {"name": "int4", "effort": 0, "options": {"weight_bits": 4}, "transforms": {}},
)
