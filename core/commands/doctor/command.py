"""`doctor`: tries each tool in a worker, where a broken one cannot take us down."""

from crosspath.commands.doctor.records import Finding, OpenProbes, Probe, Tool
from crosspath.engine.options import read_options
from crosspath.engine.path_registry import known_paths
from crosspath.records.case import ModelSpec
from crosspath.runtime import machine
from crosspath.runtime.pool import Caches, WorkerPool
from crosspath.runtime.progress import Progress
from crosspath.runtime.protocol import Failure

_LIMIT_S = 120.0


# Subject, the tool to try, and what to do if it does not work.
_ON_CPU: tuple[tuple[str, Tool, str], ...] = (
    ("eager on cpu", "torch", "Run `pip install torch`."),
    ("inductor on cpu", "cpp", "Install g++ or clang++, and Python's headers (python3-dev)."),
    ("onnx on cpu", "onnx", "Run `pip install onnxruntime onnxscript`."),
    ("xla on cpu", "jax", "Run `pip install jax`."),
    ("hf: models", "transformers", "Run `pip install transformers`."),
)
_ON_GPU: tuple[tuple[str, Tool, str], ...] = (
    ("eager on cuda", "torch", "It needs an NVIDIA GPU, its driver and a CUDA build of torch."),
    ("inductor on cuda", "triton", "Install torch's wheel for your GPU, which brings Triton."),
    ("onnx on cuda", "onnx", ""),
    ("xla on cuda", "jax", ""),
)


def doctor(progress: bool = False) -> list[Finding]:
    """What works on this machine, and how to get the rest."""
    # Before the threads start: Python 3.11 cannot parse source in two of them at once.
    settings, eager = read_options({}), known_paths()["eager"]
    with WorkerPool(Caches(settings.cache)) as pool, Progress(progress, settings.started) as shown:

        def examine(device: str) -> list[Finding]:
            findings: list[Finding] = []
            worker = None
            for subject, probe, fix in _ON_CPU if device == "cpu" else _ON_GPU:
                if findings and not findings[0].works:
                    findings.append(Finding(subject, False, f"It needs {findings[0].subject}."))
                    continue
                shown.show(device, f"trying {subject}")
                case = settings.case(ModelSpec("", "block", ""), eager, device)
                worker = worker or pool.spawn(OpenProbes(case))
                try:
                    findings.append(Finding(subject, True, worker.ask(Probe(probe), _LIMIT_S)))
                except Failure as failure:
                    findings.append(Finding(subject, False, f"{failure.reason.rstrip('.')}.", fix))
                    worker.close()
                    worker = None
            return findings

        found = pool.each(examine, ("cpu", "cuda"), machine.usable_cores())
    return [finding for findings in found for finding in findings]
