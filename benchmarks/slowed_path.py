"""Eager, kept busy for 15% longer than each call took."""

import time
from typing import Any

from crosspath.paths.contract import Compiled, Inputs, Target, Workload
from crosspath.paths.eager import Eager


class Slowed(Eager):
    def call(self, bound: Inputs) -> Any:
        start = time.perf_counter()
        raw = super().call(bound)
        end = start + 1.15 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return raw


def prepare(workload: Workload, target: Target) -> Compiled:
    return Slowed(workload, target, workload.module)
