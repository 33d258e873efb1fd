"""The worker behind a row of several processes: it hands each request to every rank.

It runs no model, so it is free to notice a rank's end while the others wait in a collective.
The ranks stay in its process group, and so end with it.
"""

import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from crosspath.records.case import Case, threads_a_rank
from crosspath.records.checks import WORST_FIRST, StageListener
from crosspath.records.measurements import Compilation, Correctness, Profile
from crosspath.records.row import PassResult, StatusInfo
from crosspath.runtime.pool import FOLDER_VARIABLE
from crosspath.runtime.process import Worker
from crosspath.runtime.protocol import Failure, Request
from crosspath.runtime.requests import Compile, Inspect, OpenCase, OpenRankGroup, TimeRound, Verify
from crosspath.worker.context import WorkerContext

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# A rank's death can show first as a lost connection in another rank.
_WAIT_FOR_CAUSE_S = 2.0


class RankGroup:
    def __init__(self, enter: StageListener, case: Case) -> None:
        self._enter, self._on_gpu = enter, case.on_gpu
        self._failure: Exception | None = None
        folder = Path(os.environ[FOLDER_VARIABLE])
        threads = str(threads_a_rank(case.threads, case.ranks))
        environment = {
            **os.environ,
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK),
        }
        # A warm compile comes back to this folder, and must not find the last group's file.
        rendezvous = folder / f"rendezvous-{os.getpid()}"
        self._ranks = [Worker(environment, leads_group=False) for _ in range(case.ranks)]
        for rank, worker in enumerate(self._ranks):
            worker.start(OpenCase(case, (rank, rendezvous)))
        self._each(Worker.wait_until_started)

    def forward(self, request: Request[Any]) -> Any:
        first = self._ranks[0]
        # The parent keeps the time limit, and ends the whole group at it.
        replies = self._each(
            lambda worker: worker.ask(request, math.inf, self._enter if worker is first else None)
        )
        match request:
            case Compile():
                return max(replies)
            case Verify():
                return _worst(replies)
            case TimeRound():  # a call lasts until its slowest rank is done
                return [max(call) for call in zip(*replies, strict=True)] if all(replies) else []
            case Inspect():
                return _memory_of_all(replies, self._on_gpu)
        return replies[0]

    def _each(self, request: Callable[[Worker], Any]) -> list[Any]:
        """Every rank's answer. The first rank that has none ends them all."""
        if self._failure:
            raise self._failure
        errors: list[Exception] = []

        def ask(rank: int) -> Any:
            try:
                return request(self._ranks[rank])
            except Exception as error:
                errors.append(_naming(rank, error))
                raise

        with ThreadPoolExecutor(len(self._ranks)) as pool:
            answers = [pool.submit(ask, rank) for rank in range(len(self._ranks))]
            wait(answers, return_when=FIRST_EXCEPTION)
            if not errors:
                return [answer.result() for answer in answers]
            if not any(map(_is_crash, errors)):
                wait(answers, _WAIT_FOR_CAUSE_S)
            self._failure = next(filter(_is_crash, errors), errors[0])
            for worker in self._ranks:
                worker.close()
        raise self._failure


def open_group(context: WorkerContext, request: OpenRankGroup) -> None:
    context.hold(RankGroup(context.enter, context.case))


def _worst(
    ranks: list[PassResult[Correctness, Compilation]],
) -> PassResult[Correctness, Compilation]:
    statuses = [rank.status or StatusInfo() for rank in ranks]

    def badness(number: int) -> tuple[int, float]:
        return WORST_FIRST.index(statuses[number].status), -(ranks[number].records[0].error or 0)

    worst = min(range(len(ranks)), key=badness)
    if len({each.status for each in statuses}) > 1:
        statuses[worst].reason = f"rank {worst}: {statuses[worst].reason}"
    ranks[worst].records[1].compile_s = max(rank.records[1].compile_s or 0.0 for rank in ranks)
    return ranks[worst]


def _memory_of_all(results: list[PassResult[Profile]], on_gpu: bool) -> PassResult[Profile]:
    ranks = [result.records[0] for result in results]
    first = ranks[0]
    first.worker_peak_bytes = sum(other.worker_peak_bytes or 0 for other in ranks)
    if first.compiler_memory_bytes is not None:
        first.compiler_memory_bytes = sum(other.compiler_memory_bytes or 0 for other in ranks)
    if first.peak_memory_bytes is not None:
        peaks = [other.peak_memory_bytes or 0 for other in ranks]
        first.peak_memory_bytes = max(peaks) if on_gpu else sum(peaks)
    return results[0]


def _is_crash(error: Exception) -> bool:
    return isinstance(error, Failure) and error.status == "crashed"


def _naming(rank: int, error: Exception) -> Exception:
    if not isinstance(error, Failure) or error.status == "unsupported":
        return error
    return Failure(error.status, error.stage, f"rank {rank}: {error.reason}", error.traceback)
