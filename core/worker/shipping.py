"""Writes a verified path's files, with a loader and a check, and runs that check."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.base.errors import Explained, first_line
from crosspath.base.notices import Notice
from crosspath.base.records import OutputCheck
from crosspath.base.tuning import Described
from crosspath.models.workload.workload import Outcome
from crosspath.paths import exported, standalone, tweaking
from crosspath.paths.ports import Ports, name_ports
from crosspath.runtime.requests import shipping as requests
from crosspath.worker import example_pickle
from crosspath.worker.calls import judged_calls
from crosspath.worker.handlers import handles
from crosspath.worker.judge import Expected
from crosspath.worker.loaded import LoadedCase

_MASK_FILL = -1e4
# What each kind's check has to do without, besides crosspath and the user's own modules.
_NOT_NEEDED = {
    "onnx": ("torch", "jax", "transformers", "onnx"),
    "jax": ("torch", "onnxruntime", "transformers"),
    "aot": ("jax", "onnxruntime", "transformers"),
    "torch": (),
}
_RUN_WITHOUT = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); "
    "runpy.run_path('check.py', run_name='__main__')"
)


@handles
def describe(loaded: LoadedCase, request: requests.Describe) -> Described:
    found, compiled = Described(snippet=_snippet(loaded)), loaded.compiled
    compiled.reset()
    got = compiled.read(compiled.call(compiled.bind(loaded.workload.inputs.fresh())))
    truth = loaded.reference().expected(1).truth
    for name, value in got.items():
        right = truth.get(name)
        if not (
            name.startswith("output") and isinstance(value, Tensor) and isinstance(right, Tensor)
        ):
            continue
        is_vectors = value.is_floating_point() and value.ndim and value.shape[-1] > 1
        if is_vectors and value.numel() and value.shape == right.shape:
            usable = right.isfinite().all(-1) & right.any(-1)
            if usable.any():
                ours, theirs = value[usable].double(), right[usable].double()
                found.cosine_similarity = float(F.cosine_similarity(ours, theirs, -1, 0).min())
            if _are_scores(name, value, loaded.workload.module):
                found.top1_agreement = float((value.argmax(-1) == right.argmax(-1)).double().mean())
            break
    return found


@handles
def ship(loaded: LoadedCase, request: requests.Ship) -> list[Notice]:
    folder, workload = request.folder, loaded.workload
    calls, reference = workload.calls, request.calls or request.plan.reference
    if request.calls is None:
        carries_state = workload.effects.state and not workload.effects.inputs
        calls = [workload.inputs] * (2 if carries_state else 1)
    judged = list(judged_calls(loaded, calls, reference))
    ports = name_ports(replace(workload, calls=calls), [outcome for outcome, _ in judged])
    loaded.compiled.reset()
    loaded.enter("export")
    package = loaded.compiled.ship(folder, ports)
    arrays, samples = {}, []
    for index, (inputs, (outcome, checks)) in enumerate(zip(calls, judged, strict=True)):
        named = dict(zip((port.name for port in ports.inputs), inputs.tensors(), strict=True))
        expected = loaded.reference(reference).expected(index + 1)
        limits = _limits(ports, checks, with_state=index == len(calls) - 1)
        for name, port in ports.observed.items():
            if port in limits:
                named[port] = _expected(name, outcome, expected)
        arrays |= {f"{index}.{name}": _array(value) for name, value in named.items()}
        samples.append(limits)
    numpy.savez(folder / "samples.npz", **arrays)  # type: ignore[arg-type]
    loader = standalone.source(f"{package.kind}_loader")
    if package.kind == "torch":
        loader = loader.replace("    fast = model\n", textwrap.indent(_lines(loaded), "    "))
        pristine = loaded.pristine(request.plan)
        example_pickle.write(pristine, calls, ports.observed, folder / "example.pkl")
    else:
        state = zip(ports.state, exported.state_of(workload), strict=True)
        numpy.savez(folder / "state.npz", **{port.name: _array(value) for port, value in state})  # type: ignore[arg-type]
    manifest = request.about | {"kind": package.kind, "settings": package.settings}
    manifest |= {key: value for key, value in vars(ports).items() if key != "observed"}
    baked = exported.baked_inputs(workload, workload.inputs) if loaded.case.path.exports else {}
    manifest |= {"baked_in": baked, "samples": samples}
    texts = {
        "loader.py": loader,
        "check.py": standalone.source("check"),
        "manifest.json": json.dumps(msgspec.to_builtins(manifest, enc_hook=repr)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    loaded.enter("run")
    _run_check(folder, package.kind)
    return package.notices


def _lines(loaded: LoadedCase) -> str:
    own, target = loaded.compiled.snippet(), loaded.target
    if own is None:
        return ""
    changes = tweaking.lines(target.tweaks, target.device, loaded.dtype)
    return tweaking.process_lines(target, loaded.workload.train) + changes + own


def _snippet(loaded: LoadedCase) -> str | None:
    lines, where = _lines(loaded), f"on {loaded.case.device}, in {loaded.dtype}"
    return f"# Given model, args and kwargs {where}:\nimport torch\n{lines}" if lines else None


def _are_scores(name: str, output: Tensor, module: nn.Module) -> bool:
    """Logits, or the result of a last layer that maps to another size, as a classifier's does."""
    last = [layer for layer in module.modules() if hasattr(layer, "out_features")][-1:]
    heads = [layer for layer in last if layer.in_features != layer.out_features == output.shape[-1]]
    return "logit" in name or (output.ndim == 2 and bool(heads))


def _limits(ports: Ports, checks: list[OutputCheck], with_state: bool) -> dict[str, Any]:
    """State can be large, and a fault in it lasts, so only the last sample keeps it."""
    return {
        ports.observed[check.name]: (
            {"rms": check.rms_allowed, "max": check.max_allowed} if check.status == "ok" else None
        )
        for check in checks
        if check.name in ports.observed and (with_state or not check.name.startswith("self."))
    }


def _expected(name: str, outcome: Outcome, expected: Expected) -> Tensor:
    """The reference's values, but the path's own where the judge allows more than one."""
    got, truth = outcome[name], expected.truth.get(name)
    assert isinstance(got, Tensor)
    if not (got.is_floating_point() and isinstance(truth, Tensor) and truth.shape == got.shape):
        return got
    is_fill = (got <= _MASK_FILL) & (truth <= 2 * got.double())
    kept = truth.where(got.isfinite() & truth.isfinite() & ~is_fill, got.to(truth.dtype))
    return kept.to(torch.promote_types(got.dtype, torch.float32))


def _array(tensor: Tensor) -> numpy.ndarray:
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return wide.detach().cpu().contiguous().numpy()


def _run_check(folder: Path, kind: str) -> None:
    own = {name.partition(".")[0] for name in example_pickle.own_modules()} - {"loader"}
    with tempfile.TemporaryDirectory() as scratch:
        # Stand-alone files must not lean on what this worker compiled.
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
        environment = os.environ | dict.fromkeys(() if kind == "torch" else caches, scratch)
        command = [sys.executable, "-P", "-B", "-c", _RUN_WITHOUT, *own, *_NOT_NEEDED[kind]]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
    if done.returncode:
        error = Explained(
            f"check.py failed: {first_line(done.stderr.strip().rpartition(chr(10))[2])}"
        )
        error.add_note(done.stderr)
        raise error
