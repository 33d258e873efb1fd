"""TorchInductor, through `torch.compile` and ahead of time."""

KNOBS = (
    "dynamo",
    {
        "name": "cudagraphs",
        "saves": {"launches": 0.75},
        "group": "graphs",
        "options": {"mode": "reduce-overhead"},
        "needs": ["cuda", "no-torch-export"],
    },
    "captured",
    {
        "name": "cpp-wrapper",
        "saves": {"launches": 0.4},
        "effort": 2,
        "group": "graphs",
        "options": {"cpp_wrapper": True},
        "needs": ["no-torch-export"],
    },
    "channels-last",
    {
        "name": "freezing",
        "saves": {"compute": 0.15, "memory": 0.2, "launches": 0.1},
        "options": {"freezing": True},
        "needs": ["inference"],
    },
    {
        "name": "autotune",
        "saves": {"compute": 0.2, "memory": 0.1},
        "effort": 4,
        "autotunes": True,
        "options": {"max_autotune": True},
        "needs": ["gpu"],
    },
    # On the CPU, Inductor has matmul templates only for frozen weights.
    {
        "name": "autotune",
        "saves": {"compute": 0.2, "memory": 0.1},
        "effort": 4,
        "autotunes": True,
        "options": {"max_autotune": True, "freezing": True},
        "needs": ["cpu", "inference"],
    },
    {
        "name": "coordinate-descent",
        "saves": {"memory": 0.25},
        "effort": 2,
        "autotunes": True,
        "options": {"coordinate_descent_tuning": True},
        "needs": ["gpu"],
    },
    # The count is written into its C++.
    {"name": "threads", "recompiles": True},
    "tf32",
    "float16",
    "autocast-float16",
    "bfloat16",
    "autocast-bfloat16",
    "int8",
    "int4",
    "fp8",
)
