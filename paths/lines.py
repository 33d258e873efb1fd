"""Runs lines of Python that define `fast`, as a user would paste them. No user names this path.

It imports no compiler, so that the time to the first result includes whatever the lines import.
"""

import contextlib
import sys
from typing import Any

from crosspath.base.notices import notice
from crosspath.paths.contract import Compiled, Facts, Target, Workload
from crosspath.paths.eager import TorchCallable


class Lines(TorchCallable):
    def __init__(self, workload: Workload, target: Target) -> None:
        assert target.artifact_dir
        self._had_dynamo = "torch._dynamo" in sys.modules
        inputs = workload.inputs
        self._names: dict[str, Any] = {
            "model": workload.module,
            "args": inputs.args,
            "kwargs": inputs.kwargs,
        }
        with contextlib.chdir(target.artifact_dir):
            exec(target.variant_options["lines"], self._names)
        super().__init__(workload, target, self._names["fast"])

    def facts(self) -> Facts:
        facts = Facts(notices=[notice("dynamo-preloaded")] if self._had_dynamo else [])
        if "compiled" in self._names and not self._runs_a_graph():
            facts.notices.append(notice("nothing-compiled"))
            facts.took_effect = False
        return facts

    def close(self) -> None:
        if save := self._names.get("save"):
            save()

    def _runs_a_graph(self) -> bool:
        from crosspath.capture.internals.host_time import timing_graphs

        with timing_graphs() as graphs:
            self.reset()
            self.call(self.bind(self.workload.inputs.fresh()))
        self.reset()
        return bool(graphs)


def prepare(workload: Workload, target: Target) -> Compiled:
    target.enter("compile")
    return Lines(workload, target)
