"""A whole call as one CUDA graph, which leaves out Python and Dynamo's guards as well."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from crosspath.models.workload.slots import SCALARS
from crosspath.paths.contract import Unsupported, Workload
from crosspath.paths.standalone.cuda_graph import graphed


def captured(function: Callable[..., Any], workload: Workload) -> Callable[..., Any]:
    if workload.effects.inputs:
        raise Unsupported("a captured call works on copies, and the model changes its inputs")
    if workload.effects.python_state:
        raise Unsupported("a captured call runs no Python, and the model keeps Python state")
    given = (*workload.inputs.args, *workload.inputs.kwargs.values())
    if not all(isinstance(value, (Tensor, *SCALARS)) for value in given):
        raise Unsupported("a captured call takes tensors and numbers, not containers of them")
    return graphed(function)
