"""Writes a verified path's files, with a loader and a check, and runs that check."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy
import torch
from torch import Tensor

from crosspath.base.errors import PathError, first_line
from crosspath.base.notices import Notice, notice
from crosspath.commands.export.records import Export
from crosspath.commands.export.worker import example_pickle
from crosspath.commands.export.worker.frozen_state import refuse_frozen_state
from crosspath.commands.export.worker.size_limits import verified_limits
from crosspath.commands.export.worker.text_files import write_text_files
from crosspath.models.workload.workload import Inputs, Outcome
from crosspath.paths import standalone
from crosspath.paths.export import flatten
from crosspath.paths.io_spec import IOSpec, make_io_spec
from crosspath.paths.transforms import precision
from crosspath.records.checks import OutputCheck
from crosspath.verify.check_call import check_call
from crosspath.verify.judge import MASK_FILL, Expected
from crosspath.worker.runner import Runner

_RUN_WITHOUT = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); "
    "runpy.run_path('check.py', run_name='__main__')"
)


@dataclass(frozen=True)
class _Sample:
    inputs: Inputs
    outcome: Outcome
    expected: Expected
    checks: list[OutputCheck]


def export(runner: Runner, request: Export) -> list[Notice]:
    folder, workload, samples = request.folder, runner.workload, _samples(runner, request.calls)
    calls = [sample.inputs for sample in samples]
    io_spec = make_io_spec(replace(workload, calls=calls), [sample.outcome for sample in samples])
    if runner.case.path.uses_torch_export:
        refuse_frozen_state(runner)
    runner.target.enter("export")
    package = runner.compiled.export(folder, io_spec)
    runner.target.enter("run")
    names = [port.name for port in io_spec.inputs]
    guards = verified_limits(runner, package.guards, calls, request.is_narrow)
    sizes = [guard.text.format(*names) for guard in guards]
    limits = _write_samples(samples, io_spec, folder / "samples.npz")
    loader = standalone.source(package.loader)
    if runner.case.path.export_kind == "settings":
        loader = loader.removesuffix("    return model\n") + textwrap.indent(
            f"{setup_lines(runner)}return fast\n", "    "
        )
        pristine = runner.model.pristine()
        example_pickle.write(pristine, calls, io_spec.observed, folder / "example.pkl")
    else:
        state = zip(io_spec.state, workload.state(), strict=True)
        numpy.savez(folder / "state.npz", **{port.name: _array(value) for port, value in state})  # type: ignore[arg-type]
    manifest = request.about | {"kind": package.kind, "settings": package.settings}
    manifest |= {key: value for key, value in vars(io_spec).items() if key != "observed"}
    baked = (
        flatten.baked_inputs(workload, workload.inputs)
        if runner.case.path.uses_torch_export
        else {}
    )
    manifest |= {"baked_in": baked, "samples": limits}
    manifest["limits"] = {"sizes": sizes, "values": package.value_checks}
    found = write_text_files(runner, folder, manifest)
    texts = {
        "loader.py": loader,
        "check.py": standalone.source(standalone.file_of("check")),
        "manifest.json": json.dumps(msgspec.to_builtins(manifest, enc_hook=repr)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    is_stand_alone = runner.case.path.export_kind == "stand-alone"
    _run_check(folder, package.without, fresh_caches=runner.target.on_gpu and is_stand_alone)
    said = [*sizes, *package.value_checks]
    return [*found, notice("export-limits", limits=said)] if said else found


def _samples(runner: Runner, calls: Path | None) -> list[_Sample]:
    """The model's calls, or else its example: twice if that shows the state being carried."""
    workload, compiled, reference = runner.workload, runner.compiled, runner.model.reference(calls)
    repeats = 2 if workload.effects.state and not workload.effects.inputs else 1
    compiled.reset()
    samples = []
    for number, inputs in enumerate(workload.calls if calls else [workload.inputs] * repeats, 1):
        if not (expected := reference.expected(number)).raises:
            call = check_call(runner, inputs, expected, number=number)
            if call.exception:
                raise call.exception
            samples.append(_Sample(inputs, call.outcome, expected, call.checks))
    compiled.reset()
    return samples


def _write_samples(samples: list[_Sample], io_spec: IOSpec, file: Path) -> list[dict[str, Any]]:
    """Returns each sample's limits."""
    arrays: dict[str, Any] = {}
    limits = [_limits(io_spec, each.checks, with_state=each is samples[-1]) for each in samples]
    for index, sample in enumerate(samples):
        named = dict(zip((p.name for p in io_spec.inputs), sample.inputs.tensors(), strict=True))
        for name, port in io_spec.observed.items():
            if port in limits[index]:
                named[port] = _expected(name, sample.outcome, sample.expected)
        arrays |= {f"{index}.{name}": _array(value) for name, value in named.items()}
    numpy.savez(file, **arrays)
    return limits


def setup_lines(runner: Runner) -> str:
    own, target = runner.compiled.snippet(), runner.target
    if own is None:
        return ""
    changes = precision.transform_lines(
        target.transforms, target.device, runner.model.artifacts.model.dtype
    )
    return precision.autocast_line(target) + changes + own


def _limits(io_spec: IOSpec, checks: list[OutputCheck], with_state: bool) -> dict[str, Any]:
    """State can be large, and a fault in it lasts, so only the last sample keeps it."""
    return {
        io_spec.observed[check.name]: (
            {"rms": check.rms_allowed or 0, "max": check.max_allowed or 0}
            if check.status == "ok"
            else None
        )
        for check in checks
        if check.name in io_spec.observed and (with_state or not check.name.startswith("self."))
    }


def _expected(name: str, outcome: Outcome, expected: Expected) -> Tensor:
    """The reference's values, but the path's own where the judge allows more than one."""
    got, truth = outcome[name], expected.truth.get(name)
    assert isinstance(got, Tensor)
    if not (got.is_floating_point() and isinstance(truth, Tensor) and truth.shape == got.shape):
        return got
    is_fill = (got <= MASK_FILL) & (truth <= 2 * got.double())
    kept = truth.where(got.isfinite() & truth.isfinite() & ~is_fill, got.to(truth.dtype))
    return kept.to(torch.promote_types(got.dtype, torch.float32))


def _array(tensor: Tensor) -> numpy.ndarray:
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return wide.detach().cpu().contiguous().numpy()


def _run_check(folder: Path, without: tuple[str, ...], fresh_caches: bool) -> None:
    own = {name.partition(".")[0] for name in example_pickle.own_modules()} - {"loader"}
    with tempfile.TemporaryDirectory() as scratch:
        # A GPU's kernels are files of their own, which a package must not find in our caches.
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
        environment = os.environ | dict.fromkeys(caches if fresh_caches else (), scratch)
        command = [sys.executable, "-P", "-B", "-c", _RUN_WITHOUT, *own, *without]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
    if done.returncode:
        error = PathError(
            f"check.py failed: {first_line(done.stderr.strip().rpartition(chr(10))[2])}"
        )
        error.add_note(done.stderr)
        raise error
