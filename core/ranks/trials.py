"""Trials of a split model: one rank among several processes, or all ranks as a JAX mesh."""

import importlib
from dataclasses import replace
from pathlib import Path

import torch

from crosspath import machine
from crosspath.kernel_records import Roofline
from crosspath.measure.plans import Plan
from crosspath.measure.roofline import roofline_of
from crosspath.measure.trial import Trial
from crosspath.models.workload.workload import Outcome
from crosspath.paths.registry import PathInfo
from crosspath.ranks import lockstep
from crosspath.ranks.sharding import SEQUENCE_AXIS, threads_a_rank
from crosspath.ranks.splitting import split_inputs, split_module
from crosspath.records import OutputCheck, RunResult
from crosspath.settings import Settings
from crosspath.workers.messages import StageListener


class SplitTrial(Trial):
    def __init__(
        self, enter: StageListener, path: PathInfo, device: str, settings: Settings
    ) -> None:
        super().__init__(enter, path, device, settings)
        self.own_threads = threads_a_rank(settings.threads, settings.ranks)

    def load(self, plan: Plan) -> Plan:
        plan = super().load(plan)
        self.workload.sharding = plan.model.sharding
        torch.set_num_threads(self.own_threads)
        self.target = replace(self.target, threads=self.own_threads)
        return plan

    def verify(self, plan: Plan, row: RunResult) -> RunResult:
        row = super().verify(plan, row)
        ranks, threads = self.settings.ranks, self.settings.threads
        if row.status == "wrong":
            row.missing["location"] = "if it is ok without --ranks, check the model's plan"
        if plan.on_gpu:
            row.notes.append(f"{ranks} ranks have a GPU each; kernels and memory are one rank's")
            return row
        row.notes.append(
            f"{ranks} ranks share the row's threads ({threads}); "
            "kernels are one rank's, and memory is that of all"
        )
        if threads < ranks:
            row.warnings.append("there are more ranks than threads, so ranks wait for a core")
        return row

    def capture(self, row: RunResult, stages: bool) -> RunResult:
        row = super().capture(row, stages)
        if row.collectives is None:
            unseen = "none was seen in a call, as happens when a CUDA graph replays it"
            row.missing["collectives"] = row.missing.get("kernels", unseen)
        return row

    def roofline(self, keep: bool) -> Roofline:
        """One rank's, like the kernels. Ranks measure it side by side, so it is not kept."""
        return roofline_of(self.target, self.settings.cache, keep=False)


class RankTrial(SplitTrial):
    def __init__(
        self,
        enter: StageListener,
        path: PathInfo,
        device: str,
        settings: Settings,
        rank: int,
        rendezvous: Path,
    ) -> None:
        kind, _, first = device.partition(":")
        self._rank = rank
        self._device = device if kind == "cpu" else f"{kind}:{int(first or 0) + rank}"
        self._group = lockstep.join(rendezvous, rank, settings.ranks, torch.device(self._device))
        super().__init__(enter, path, self._device, settings)

    def load(self, plan: Plan) -> Plan:
        plan = super().load(replace(plan, device=self._device))
        workload = self.workload
        assert workload.sharding
        split_module(workload.module, workload.sharding, self._rank, self._group)
        workload.inputs = split_inputs(workload.inputs, workload.sharding, self._rank)
        lockstep.agreed(True)  # or a rank's compile time would include another's loading
        return plan

    def check(self, outcome: Outcome, call: int) -> list[OutputCheck]:
        assert self.workload.sharding
        for name, value in outcome.items() if self.workload.sharding.sequence else ():
            if isinstance(value, torch.Tensor):
                outcome = outcome | {name: lockstep.joined_up(value, SEQUENCE_AXIS)}
                break
        return super().check(outcome, call)

    def settle_on_cores(self) -> None:
        """Each rank takes its own part of the cores that every other row runs on."""
        if self.target.on_gpu:
            return
        cpus = machine.allowed_cpus()[: self.settings.threads]
        first = self._rank * self.own_threads
        own = {cpus[(first + offset) % len(cpus)] for offset in range(self.own_threads)}
        # Otherwise gloo's network thread, on waking, takes the core from a thread that it then
        # has to wait for, and a collective takes about four times as long.
        machine.pin_threads(own, as_batch=True)


class MeshTrial(SplitTrial):
    def __init__(
        self, enter: StageListener, path: PathInfo, device: str, settings: Settings
    ) -> None:
        super().__init__(enter, path, device, settings)
        self.path_module = importlib.import_module("crosspath.paths.xla.mesh")
        if device == "cpu":
            self.path_module.make_host_devices(settings.ranks)
