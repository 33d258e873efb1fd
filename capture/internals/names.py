"""Private names of torch's that code outside this package needs. Importing one that moved fails."""

import sys
from typing import Any

import torch
from torch import nn
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

assert_async = torch._assert_async
int_mm, scaled_mm = torch._int_mm, torch._scaled_mm
pack_int4, int4_mm = torch._convert_weight_to_int4pack, torch._weight_int4pack_mm
pack_int4_for_cpu = torch._convert_weight_to_int4pack_for_cpu
int4_mm_for_cpu = torch._weight_int4pack_mm_for_cpu


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Its parameters, buffers and children, without the checks of setattr."""
    return module._parameters, module._buffers, module._modules


def load_dynamo() -> None:
    import torch._dynamo  # noqa: F401


def loaded_dynamo_config() -> Any:
    """None in a process that has not needed Dynamo."""
    return sys.modules.get("torch._dynamo.config")


def in_func_transform() -> bool:
    """Inside `torch.func.grad` or `vmap`, a tensor is a wrapper with no memory of its own."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def latest_step() -> int:
    """Autograd has numbered an op's step by the time that the op runs."""
    return torch.autograd._get_sequence_nr() - 1


def running_step() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def trace_start_ns(profiler: Any) -> int:
    """The moment from which the times of its events count, as `time.time_ns` gives it."""
    return profiler.profiler.kineto_results.trace_start_ns()


def allocator_events(profiler: Any) -> list[int]:
    """In order, the bytes of each allocation on the CPU, and minus those of each release."""
    events = [e for e in profiler.kineto_results.events() if e.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
