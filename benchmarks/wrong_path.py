"""A path that is fast because it does no work: it gives its input back."""

from crosspath.paths.contract import Compiled, Target, Workload
from crosspath.paths.eager import TorchCallable


def prepare(workload: Workload, target: Target) -> Compiled:
    return TorchCallable(workload, target, lambda x: x)
