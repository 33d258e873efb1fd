"""Runs the user's program with our agent in it, and reads what the run left."""

import dataclasses
import os
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crosspath.base.errors import CrosspathError, first_line
from crosspath.base.secrets import redact, redact_command
from crosspath.commands.tune.program.records import PartOrder, ProgramEvent, ProgramReport
from crosspath.commands.watch.launcher import Agent, Launcher
from crosspath.engine.session import Session
from crosspath.engine.timing import TOLERATED_FOREIGN_CORES
from crosspath.runtime import machine

_AGENT = "crosspath.commands.tune.program.agent:ProgramAgent"
_MOST_PRINTED_BYTES, _TAIL_BYTES = 16 * 10**6, 16_000


class ProgramFailed(CrosspathError):
    """It exited with an error, or left no report."""


@dataclass(frozen=True)
class ProgramRun:
    report: ProgramReport
    printed: str
    # Until its first call of a model, and until its end.
    loading_s: float
    wall_s: float
    disturbed: bool

    def seconds_in(self, name: str) -> float:
        return sum(each.seconds for each in self.report.components if each.name == name)

    def seconds_in_part(self, name: str) -> float:
        return self.report.parts[name].seconds if name in self.report.parts else 0.0


class Program:
    def __init__(self, session: Session, words: Sequence[str]) -> None:
        self._session, self._words, self._folder = session, words, session.pool.new_folder()
        self.name = shlex.join(redact_command(words))
        # The methods that call its components, once a survey has found them.
        self.entries: list[str] = []
        self.runs = 0

    def run(
        self, why: str, orders: Mapping[str, PartOrder], tolerance: float | None = None
    ) -> ProgramRun:
        """With no orders it is a survey. With no tolerance, what its models return is kept."""
        self.runs += 1
        self._session.progress.clear()
        self._session.progress.say(f"run {self.runs} of the program: {why}")
        returns = {"file": str(self._folder / "returns"), "tolerance": tolerance}
        arguments = {
            "orders": {name: dataclasses.asdict(each) for name, each in orders.items()},
            "entries": self.entries,
            "returns": returns if orders else None,
        }
        follow = ["torch", *(entry.partition(":")[0] for entry in self.entries)]
        agent = Agent(_AGENT, arguments, ProgramEvent, follow, ["cloudpickle"])
        variables = {"ORT_DISABLE_TELEMETRY": os.environ.get("ORT_DISABLE_TELEMETRY", "1")}
        with (
            Launcher(self._words, agent) as launcher,
            (self._folder / "stdout").open("w+b") as stdout,
            (self._folder / "stderr").open("w+b") as stderr,
        ):
            started, foreign_s = time.time(), _foreign_seconds()
            ending = launcher.run(
                variables=variables, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )
            wall_s, foreign_s = time.time() - started, _foreign_seconds() - foreign_s
            if ending.signalled:
                raise KeyboardInterrupt
            stdout.seek(0)
            stderr.seek(max(stderr.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            printed = stdout.read(_MOST_PRINTED_BYTES).decode(errors="replace")
            if ending.exit_code:
                raise self._failure(ending.exit_code, stderr.read().decode(errors="replace"))
            report = self._report(list(launcher.logs.values()))
        on_cpu = all(each.device == "cpu" for each in report.components)
        spare = len(machine.allowed_cpus()) - (report.threads if on_cpu else 1)
        disturbed = foreign_s / wall_s > max(spare, 0) + TOLERATED_FOREIGN_CORES
        return ProgramRun(report, printed, report.first_call_at - started, wall_s, disturbed)

    def _failure(self, code: int, stderr: str) -> ProgramFailed:
        last = first_line(stderr.strip().rpartition("\n")[2]).rstrip(".")
        error = ProgramFailed(
            f"{self.name} exited with {code}" + (f": {last}." if last else "."),
            "It has to run to its end, more than once, and with nothing on stdin.",
        )
        error.add_note(redact(stderr))
        return error

    def _report(self, logs: list[list[ProgramEvent]]) -> ProgramReport:
        events = [event for log in logs for event in log]
        if failure := next((event.failure for event in events if event.failure), None):
            raise ProgramFailed(f"{self.name} could not be followed: {failure}.")
        calling = sum(any(event.calls_a_module for event in log) for log in logs)
        if not calling:
            raise ProgramFailed(
                f"{self.name} was not seen to call an nn.Module.",
                "It has to call one as model(x), in a Python that is given none of -I, -E and -S.",
            )
        if calling > 1:
            raise ProgramFailed(
                f"{self.name} calls modules in {calling} processes.", "Run it in one."
            )
        if (report := next((event.report for event in events if event.report), None)) is None:
            raise ProgramFailed(
                f"the process of {self.name} that calls modules ended without its exit handlers.",
                "Call them in the main process, and end that without os._exit.",
            )
        return report


def _foreign_seconds() -> float:
    """A child counts as ours once it has ended, which workers do before the program runs."""
    return machine.busy_seconds(machine.allowed_cpus()) - sum(os.times()[:4])
