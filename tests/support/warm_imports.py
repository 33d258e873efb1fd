"""What the suite's fork server loads once, and nearly every worker would load for itself."""

import importlib
import os

import jax
import torch
from torch._inductor.codecache import torch_key
from torch._inductor.fx_passes import joint_graph
from torch.onnx._internal.exporter._registration import ONNXRegistry

del __file__  # or it would count as one of each model's source files
for module in (
    "quick_export",
    *("crosspath.paths.inductor.path", "crosspath.paths.onnx.path", "crosspath.paths.xla.path"),
    *("crosspath.worker.builder", "crosspath.commands.breaks.worker", "crosspath.worker.trials"),
    *("sympy.tensor.tensor", "torch.distributed.tensor", "torch.export._trace"),
    *("torch._inductor.codegen.cpp", "torch.utils.cpp_extension"),
    *("transformers.generation.utils", "transformers.modeling_utils"),
    "transformers.models.auto.modeling_auto",
):
    importlib.import_module(module)
torch_key()  # a hash of all of torch's source
joint_graph.lazy_init(torch.device("cpu"))
ONNXRegistry.from_torchlib()
# JAX read this as it loaded, and each worker has its own.
os.register_at_fork(
    after_in_child=lambda: jax.config.update(
        "jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR")
    )
)
