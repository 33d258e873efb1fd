"""Ways to compile and call a workload. docs/contributing.md shows how to add one."""

# The parent reads this, and the literals of each, without importing them.
BUILT_IN = (
    "eager",
    "inductor.path",
    "inductor.aot",
    "onnx.path",
    "xla.path",
    "dynamo",
    "files.path",
    "hf_generate",
)
