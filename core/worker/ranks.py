"""One rank of a split model, among several processes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from crosspath.capture import rank_sync
from crosspath.models.workload.splitting import split_inputs, split_module
from crosspath.models.workload.workload import Outcome
from crosspath.records.case import SEQUENCE_AXIS
from crosspath.runtime import machine
from crosspath.verify.judge import Expected
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel, Runner


@dataclass(frozen=True)
class Rank:
    number: int
    group: Any


def join_ranks(context: WorkerContext, number: int, rendezvous: Path) -> None:
    case = context.case
    kind, _, first = case.device.partition(":")
    device = f"{kind}:{int(first or 0) + number}" if case.on_gpu else kind
    context.case = replace(case, device=device)
    group = rank_sync.join_group(rendezvous, number, case.ranks, torch.device(device))
    context.hold(Rank(number, group))


class RankRunner(Runner):
    def __init__(self, model: LoadedModel, rank: Rank) -> None:
        self._rank, workload = rank.number, model.workload
        assert workload.sharding
        split_module(workload.module, workload.sharding, rank.number, rank.group)
        workload.inputs = split_inputs(workload.inputs, workload.sharding, rank.number)
        rank_sync.all_ranks(True)  # or a rank's compile time would include another's loading
        super().__init__(model)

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
