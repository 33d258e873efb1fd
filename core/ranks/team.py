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

from crosspath.kernel_records import Roofline
from crosspath.measure.plans import Plan
from crosspath.paths.registry import PathInfo
from crosspath.ranks.sharding import threads_a_rank
from crosspath.records import RunResult
from crosspath.settings import Settings
from crosspath.workers.crew import FOLDER_VARIABLE
from crosspath.workers.messages import Failure, StageListener
from crosspath.workers.worker import Worker

_RANK = "crosspath.ranks.trials:RankTrial"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# A rank's death can show first as a lost connection in another rank.
_WAIT_FOR_CAUSE_S = 2.0
_WORST_FIRST = ("wrong", "unverified", "ok")


class Team:
    def __init__(
        self, enter: StageListener, path: PathInfo, device: str, settings: Settings
    ) -> None:
        self._on_gpu = device != "cpu"
        self._failure: Exception | None = None
        folder = Path(os.environ[FOLDER_VARIABLE])
        threads = str(threads_a_rank(settings.threads, settings.ranks))
        environment = {
            **os.environ,
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK),
        }
        # A warm compile comes back to this folder, and must not find the last team's file.
        rendezvous = folder / f"rendezvous-{os.getpid()}"
        self._ranks = [
            Worker(folder / f"rank-{rank}.log", environment, leads_group=False)
            for rank in range(settings.ranks)
        ]
        self._ranks[0].on_stage = enter
        for rank, worker in enumerate(self._ranks):
            worker.start(_RANK, path, device, settings, rank, rendezvous)
        self._each(Worker.wait_until_started)

    def compile(self, plan: Plan) -> float:
        return max(self._ask("compile", plan))

    def verify(self, plan: Plan, row: RunResult) -> RunResult:
        """Every rank's answer is judged, and the worst stands for the row."""
        rows: list[RunResult] = self._ask("verify", plan, row)
        worst = min(rows, key=lambda r: (_WORST_FIRST.index(r.status), -(r.error or 0)))
        if any(other.status != worst.status for other in rows):
            worst.reason = f"rank {rows.index(worst)}: {worst.reason}"
        worst.compile_s = max(other.compile_s or 0.0 for other in rows)
        return worst

    def warm_up(self) -> None:
        self._ask("warm_up")

    def time_round(self, seconds: float) -> list[float]:
        """A call lasts until its slowest rank is done."""
        rounds = self._ask("time_round", seconds)
        return [max(call) for call in zip(*rounds, strict=True)] if all(rounds) else []

    def inspect(self, row: RunResult) -> RunResult:
        rows: list[RunResult] = self._ask("inspect", row)
        first = rows[0]
        first.worker_peak_bytes = sum(other.worker_peak_bytes or 0 for other in rows)
        if first.peak_memory_bytes is not None:
            peaks = [other.peak_memory_bytes or 0 for other in rows]
            first.peak_memory_bytes = max(peaks) if self._on_gpu else sum(peaks)
        return first

    def capture(self, row: RunResult, stages: bool) -> RunResult:
        return self._ask("capture", row, stages)[0]

    def roofline(self, keep: bool) -> Roofline:
        return self._ask("roofline", keep)[0]

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        # The parent keeps the time limit, and ends the whole group at it.
        return self._each(lambda worker: worker.ask(method, *arguments, timeout=math.inf))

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


def _is_crash(error: Exception) -> bool:
    return isinstance(error, Failure) and error.status == "crashed"


def _naming(rank: int, error: Exception) -> Exception:
    if not isinstance(error, Failure) or error.status == "unsupported":
        return error
    return Failure(error.status, error.stage, f"rank {rank}: {error.reason}", error.traceback)
