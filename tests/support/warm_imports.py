"""What the suite's fork server loads once, and nearly every worker would load for itself."""

import onnxscript.function_libs.torch_lib.ops  # noqa: F401
import quick_export  # noqa: F401
import transformers.generation.utils
import transformers.modeling_utils
import transformers.models.auto.modeling_auto  # noqa: F401
from torch._inductor.codecache import torch_key

import crosspath.paths.inductor
import crosspath.paths.onnx.path
import crosspath.worker.building
import crosspath.worker.tracing
import crosspath.worker.trials  # noqa: F401

torch_key()  # a hash of all of torch's source
del __file__  # or it would count as one of each model's source files
