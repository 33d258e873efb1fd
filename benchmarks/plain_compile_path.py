"""`torch.compile` with none of crosspath's hooks on it."""

import torch
import torch._inductor.compile_fx

from crosspath.paths.contract import Compiled, Target, Workload
from crosspath.paths.eager import TorchCallable


def prepare(workload: Workload, target: Target) -> Compiled:
    return TorchCallable(workload, target, torch.compile(workload.module))
