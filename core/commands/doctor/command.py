"""`doctor`: tries each tool in a worker, where a broken one cannot take us down."""

from collections.abc import Iterator

from crosspath.commands.doctor.records import Finding, ProbePath, ProbeTransformers
from crosspath.engine.options import read_options
from crosspath.engine.path_registry import known_paths
from crosspath.records.case import ModelSpec
from crosspath.records.path_info import EAGER
from crosspath.runtime import machine
from crosspath.runtime.pool import Caches, WorkerPool
from crosspath.runtime.progress import Progress
from crosspath.runtime.protocol import Failure, Open, Request

_LIMIT_S = 120.0


def doctor(progress: bool = False) -> list[Finding]:
    """What works on this machine, and how to get the rest."""
    # Before the threads start: Python 3.11 cannot parse source in two of them at once.
    settings, eager = read_options({}), known_paths()[EAGER]
    with WorkerPool(Caches(settings.cache)) as pool, Progress(progress, settings.started) as shown:

        def examine(device: str) -> list[Finding]:
            findings: list[Finding] = []
            worker = None
            for subject, probe, fix in _probes_on(device):
                if findings and not findings[0].works:
                    findings.append(Finding(subject, False, f"It needs {findings[0].subject}."))
                    continue
                shown.show(device, f"trying {subject}")
                case = settings.case(ModelSpec("", "block", ""), eager, device)
                worker = worker or pool.spawn(Open(case))
                try:
                    findings.append(Finding(subject, True, worker.ask(probe, _LIMIT_S)))
                except Failure as failure:
                    findings.append(Finding(subject, False, f"{failure.reason.rstrip('.')}.", fix))
                    worker.close()
                    worker = None
            return findings

        found = pool.each(examine, ("cpu", "cuda"), machine.usable_cores())
    return [finding for findings in found for finding in findings]


def _probes_on(device: str) -> Iterator[tuple[str, Request[str], str]]:
    """Each with its subject, and what to do if it fails. Eager comes first."""
    for path in known_paths().values():
        if device in path.probes:
            yield f"{path.name} on {device}", ProbePath(path.module), path.probes[device]
    if device == "cpu":
        yield "hf: models", ProbeTransformers(), "Run `pip install transformers`."
