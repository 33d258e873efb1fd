"""A split model in its worker: one rank among several processes, or all ranks as a JAX mesh."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from crosspath.capture import rank_sync
from crosspath.models.workload.splitting import split_inputs, split_module
from crosspath.models.workload.workload import Outcome
from crosspath.records.artifacts import Artifacts
from crosspath.records.case import SEQUENCE_AXIS, Case
from crosspath.records.checks import StageListener
from crosspath.runtime import machine
from crosspath.verify.judge import Expected
from crosspath.worker.runner import LoadedCase


class Rank(LoadedCase):
    def __init__(self, enter: StageListener, case: Case, rank: int, rendezvous: Path) -> None:
        kind, _, first = case.device.partition(":")
        device = f"{kind}:{int(first or 0) + rank}" if case.on_gpu else kind
        self._rank = rank
        self._group = rank_sync.join_group(rendezvous, rank, case.ranks, torch.device(device))
        super().__init__(enter, replace(case, device=device))

    def load(self, artifacts: Artifacts) -> None:
        super().load(artifacts)
        workload = self.workload
        assert workload.sharding
        split_module(workload.module, workload.sharding, self._rank, self._group)
        workload.inputs = split_inputs(workload.inputs, workload.sharding, self._rank)
        rank_sync.all_ranks(True)  # or a rank's compile time would include another's loading

    def read(self, raw: Any, expected: Expected) -> Outcome:
        assert self.workload.sharding
        outcome = super().read(raw, expected)
        if self.workload.sharding.sequence:
            for name, value in outcome.items():
                if isinstance(value, torch.Tensor):
                    return outcome | {name: rank_sync.gathered(value, SEQUENCE_AXIS)}
        return outcome

    def settle_on_cores(self) -> None:
        """Each rank takes its own part of the cores that every other row runs on."""
        if self.target.on_gpu:
            return
        cpus = machine.allowed_cpus()[: self.case.threads]
        first = self._rank * self.target.threads
        own = {cpus[(first + offset) % len(cpus)] for offset in range(self.target.threads)}
        # Otherwise gloo's network thread, on waking, takes the core from a thread that it then
        # has to wait for, and a collective takes about four times as long.
        machine.pin_threads(own, as_batch=True)


class Mesh(LoadedCase):
    def __init__(self, enter: StageListener, case: Case) -> None:
        super().__init__(enter, case)
        self.path_module = importlib.import_module("crosspath.paths.xla.mesh")
        if not case.on_gpu:
            self.path_module.make_host_devices(case.ranks)
