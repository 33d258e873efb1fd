"""The smallest real use of each tool. A probe returns what it found, or raises."""

import importlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from typing import Any, get_args

from crosspath.base.errors import PathError, first_line
from crosspath.commands.doctor.records import OpenProbes, Probe, Tool
from crosspath.records.checks import StageListener

_ADDER = """<ir_version: 10, opset_import: ["": 20]>
twice (float[4] x) => (float[4] y) { y = Add(x, x) }"""


def open_probes(enter: StageListener, request: OpenProbes) -> str:
    return request.case.device


def probe(device: str, request: Probe) -> str:
    tools = (_torch, _cpp, _triton, _onnx, _jax, _transformers)
    return dict(zip(get_args(Tool), tools, strict=True))[request.tool](device)


def _torch(device: str) -> str:
    import torch

    if device == "cpu":
        return f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}"
    if not torch.cuda.is_available():
        raise PathError("torch sees no GPU" if torch.version.cuda else "torch has no CUDA")
    torch.ones(4, device="cuda").sum().item()
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


def openmp_includes() -> list[str]:
    """Apple's compiler has no omp.h. Inductor looks for one in these places."""
    if sys.platform != "darwin":
        return []
    prefixes = [os.environ.get("OMP_PREFIX"), os.environ.get("CONDA_PREFIX")]
    if brew := shutil.which("brew"):
        asked = subprocess.run([brew, "--prefix", "libomp"], capture_output=True, text=True)
        prefixes.append(asked.stdout.strip())
    return [f"-I{prefix}/include" for prefix in prefixes if prefix]


def _cpp(device: str) -> str:
    default = "clang++" if sys.platform == "darwin" else "g++"
    compiler = shlex.split(os.environ.get("CXX", default))
    include = f"-I{sysconfig.get_path('include')}"
    try:
        built = subprocess.run(
            [*compiler, "-std=c++17", include, *openmp_includes(), "-fsyntax-only", "-xc++", "-"],
            input="#include <Python.h>\n#include <omp.h>\n",
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise PathError(f"{compiler[0]} cannot be run: {error.strerror}") from error
    if built.returncode:
        raise PathError(f"{compiler[0]} failed: {first_line(built.stderr)}")
    return first_line(subprocess.check_output([*compiler, "--version"], text=True))


def _triton(device: str) -> str:
    triton: Any = importlib.import_module("triton")
    target = triton.runtime.driver.active.get_current_target()
    return f"triton {triton.__version__}, sm_{target.arch}"


def _onnx(device: str) -> str:
    import tempfile
    from pathlib import Path

    import numpy
    import onnx.parser
    import onnxruntime
    import onnxscript
    import torch

    from crosspath.paths.contract import Target
    from crosspath.paths.onnx.providers import choose_provider

    provider = choose_provider(Target(torch.device(device), "float32"))
    onnx.save(onnx.parser.parse_model(_ADDER), file := Path(tempfile.mkdtemp(), "twice.onnx"))
    session = provider.open(file, onnxruntime.SessionOptions())
    session.run(None, {"x": numpy.ones(4, numpy.float32)})
    versions = f"onnxruntime {onnxruntime.__version__}, onnxscript {onnxscript.__version__}"
    return f"{versions}, {provider.name}"


def _jax(device: str) -> str:
    import jax
    import torch

    from crosspath.paths.xla.path import find_device

    found = find_device(torch.device(device))
    jax.jit(jax.numpy.sin)(jax.device_put(1.0, found)).block_until_ready()
    return f"jax {jax.__version__}, {found.device_kind}"


def _transformers(device: str) -> str:
    import transformers

    return f"transformers {transformers.__version__}"
