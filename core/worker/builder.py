"""Builds a model, for every command, and writes the snapshot and references that others load."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError, UnsupportedDtype, describe
from crosspath.base.notices import notice
from crosspath.base.secrets import redact_settings
from crosspath.models.workload import quantised, snapshot
from crosspath.models.workload.function import takes_a_training_step
from crosspath.models.workload.loader import ModelLoader
from crosspath.models.workload.module_state import read_slots
from crosspath.models.workload.training import mark_inputs
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Outcome, Workload
from crosspath.paths.contract import Target
from crosspath.records.artifacts import Artifacts, ModelInfo
from crosspath.records.case import Case, ModelSpec
from crosspath.records.checks import StageListener
from crosspath.runtime import memory, requests
from crosspath.verify import precision
from crosspath.verify.devices import check_gpu, lasting_gpu_load, name_of, start_device
from crosspath.verify.judge import FLOORS, Expected, Tolerance, judge, worst_error
from crosspath.verify.oracle import Oracle
from crosspath.verify.reference import Reference
from crosspath.worker import sources
from crosspath.worker.context import WorkerContext
from crosspath.worker.sharding import read_sharding, refuse_effects
from crosspath.worker.sweeps import describe_calls, make_with_calls

_MORE_THAN_ANY_SNAPSHOT = 1 << 60


@dataclass
class BuiltModel:
    case: Case
    enter: StageListener
    loader: ModelLoader
    workload: Workload
    info: ModelInfo
    # None if its data went to the device, and not to a file for other workers.
    snapshot_file: Path | None

    @property
    def snapshot(self) -> Path:
        assert self.snapshot_file
        return self.snapshot_file

    def target_on(self, device: str) -> Target:
        chosen = precision.configure_torch(device, self.info.dtype)
        return Target(chosen, self.info.dtype, self.case.autocast, self.case.threads)


def list_params(
    context: WorkerContext, request: requests.ListParams
) -> tuple[list[str], list[str]]:
    loader = ModelLoader(context.case.spec, context.case.seed)
    loader.open_config()
    return list(loader.params), list(loader.spec.sizes or ())


def build(context: WorkerContext, request: requests.Build) -> ModelInfo:
    case, spec = context.case, context.case.spec
    _check_settings(case, request.devices)
    # A GPU takes seconds to start, and does not hold the GIL. The user's code may change
    # process-wide settings as it runs, so only a block is built meanwhile.
    aside = ThreadPoolExecutor(2)
    started = aside.map(start_device, request.devices if spec.kind == "block" else ())
    sources.note_opened_files()
    loader = ModelLoader(spec, case.seed)
    device = "cpu" if request.snapshot else case.device
    steps = None
    if request.sweep is not None:
        workload, steps = make_with_calls(loader, request.sweep)
    elif request.with_data:
        workload = loader.make(device)
    else:
        workload = loader.make(from_snapshot_of=_MORE_THAN_ANY_SNAPSHOT)
    if request.with_calls and (steps or not workload.calls):  # a sweep adds to the model's own
        workload.calls += loader.listed_calls()
    if workload.train:
        for call in workload.calls:
            mark_inputs(workload.module, call.tensors())
    sharding = read_sharding(loader, workload, case.ranks) if case.ranks > 1 else None
    if request.with_data:
        _refuse_meta(workload, spec)
        snapshot.cast(workload, precision.storage_dtype(case.dtype, case.autocast), device)
    model = _describe(loader, workload, case)
    model.sharding = sharding
    if steps is not None:
        describe_calls(model, workload, steps)
    if case.quantize:
        _quantize(workload, model, case.quantize)
    if request.snapshot:
        fingerprint = aside.submit(snapshot.fingerprint, workload)
        _save(workload, spec, request.snapshot)
        model.fingerprint = fingerprint.result()
    list(started)
    context.hold(BuiltModel(case, context.enter, loader, workload, model, request.snapshot))
    return model


def make_reference(built: BuiltModel, request: requests.MakeReference) -> Artifacts:
    model, workload = built.info, built.workload
    if model.dtype == "tf32" and request.device == "cpu":
        raise UnsupportedDtype("TF32 exists only on NVIDIA GPUs; use --dtype float32 on the CPU")
    built.enter("run")
    artifacts = Artifacts(model, built.snapshot, request.reference)
    target = built.target_on(request.device)
    if model.spec.kind == "pt2":  # its graph has the device written into it
        workload = built.loader.make(str(target.device))
    if target.on_gpu:
        gpu = torch.get_device_module(target.device)
        artifacts.free_gpu_bytes = gpu.mem_get_info()[0]
        artifacts.gpu_name = name_of(gpu.get_device_properties(target.device))
        if load := lasting_gpu_load(str(gpu.get_device_properties(target.device).uuid)):
            artifacts.notices.append(notice("disturbed", gpu_percent=load))
    artifacts.data_bytes = snapshot.data_bytes(workload)
    before = memory.resident_bytes()
    reference = reference_of(built.case, built.loader, workload, artifacts.snapshot, target)
    peak = (
        torch.accelerator.max_memory_allocated() if target.on_gpu else memory.peak_bytes() - before
    )
    # The peak is the float64 run's, where everything is two to four times as large.
    artifacts.working_bytes = max(0, peak - snapshot.data_bytes(workload)) // 2
    if model.sharding:
        refuse_effects(model.spec.name, reference.effects)
    reference.save(artifacts.reference)
    artifacts.notices += reference.notices()
    artifacts.accumulates, artifacts.autocast = reference.effects.accumulates, reference.autocast
    artifacts.keeps_state = bool(reference.effects.state or reference.effects.python_state)
    artifacts.draws_random = reference.draws_random
    artifacts.trains = workload.train or takes_a_training_step(workload.module)
    return artifacts


def make_quantized_reference(
    built: BuiltModel, request: requests.MakeQuantizedReference
) -> Artifacts:
    plain, target = request.unquantized, built.target_on(request.device)
    artifacts = replace(plain, model=replace(plain.model))
    artifacts.snapshot, artifacts.reference = (
        plain.reference.with_suffix(s) for s in (".data", ".expected")
    )
    workload = ModelLoader(plain.model.spec, built.case.seed).make(
        from_snapshot_of=plain.data_bytes
    )
    snapshot.load_snapshot(workload, plain.snapshot, str(target.device))
    _quantize(workload, artifacts.model, request.scheme)
    artifacts.model.fingerprint = snapshot.fingerprint(workload)
    snapshot.save_snapshot(workload, artifacts.snapshot)
    reference = reference_of(built.case, built.loader, workload, artifacts.snapshot, target)
    reference.save(artifacts.reference)
    artifacts.notices = [*(n for n in plain.notices if n.code == "disturbed"), *reference.notices()]
    truth = Reference.load(plain.reference).expected(1).truth
    rounded: Outcome = {
        name: value
        for name, value in reference.expected(1).truth.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    checks = judge(rounded, Expected(truth, truth), Tolerance(target.dtype), 1)
    artifacts.quantization_error = worst_error([check for check in checks if check.name in rounded])
    if artifacts.quantization_error is not None:
        artifacts.notices.append(notice("quantised", error=artifacts.quantization_error))
    if request.scheme != "int4" and artifacts.quantization_error:
        # Activations are rounded too, and the least difference flips some of those roundings.
        artifacts.floor = max(artifacts.quantization_error, FLOORS[target.dtype])
    return artifacts


def reference_of(
    case: Case, loader: ModelLoader, workload: Workload, file: Path, target: Target
) -> Reference:
    if case.oracle:
        return resolve_name(f"crosspath.{case.oracle}")(loader, workload, file, target)
    return Oracle(workload, file, target).reference()


def _check_settings(case: Case, devices: tuple[str, ...]) -> None:
    """The checks that need torch."""
    for device in devices:
        if device != "cpu":
            check_gpu(device, case.ranks)
    if case.compile_options:
        from crosspath.capture.internals.compile_options import CompileOptions

        CompileOptions(case.compile_options)


def _refuse_meta(workload: Workload, spec: ModelSpec) -> None:
    if any(tensor.is_meta for tensor in tensors(read_slots(workload.module))):
        raise CrosspathError(
            f"{spec.name} has weights on the meta device, which hold no values.",
            "Build it on the CPU.",
        )


def _describe(loader: ModelLoader, workload: Workload, case: Case) -> ModelInfo:
    training = any(module.training for module in workload.module.modules())
    dtype = case.dtype or precision.dtype_as_built(workload)
    model = ModelInfo(
        loader.spec, redact_settings(loader.params), dtype, "train" if training else "eval"
    )
    model.tokens, model.notices = workload.tokens, list(loader.notices)
    model.input_shapes = [_shape_of(tensor) for tensor in workload.inputs.tensors()]
    model.weight_bytes = quantised.stored_bytes(workload.module)
    sources.record_sources(model, case.spec)
    if training and not workload.train and not takes_a_training_step(workload.module):
        model.notices.append(notice("training-mode"))
    return model


def _shape_of(tensor: Tensor) -> list[int]:
    return [tensor.numel()] if tensor.is_nested else list(tensor.shape)


def _quantize(workload: Workload, model: ModelInfo, scheme: str) -> None:
    swapped, layers = quantised.quantise(workload.module, scheme)
    if not swapped:
        raise CrosspathError(
            f"{model.spec.name} has no linear layer to quantize.",
            "--quantize takes nn.Linear layers whose sizes are multiples of 16, or 32 for int4.",
        )
    quantised.prepare_all(workload.module)
    model.weight_bytes = quantised.stored_bytes(workload.module)
    if swapped < layers:
        model.notices = [*model.notices, notice("unquantised", left=layers - swapped, of=layers)]


def _save(workload: Workload, spec: ModelSpec, file: Path) -> None:
    try:
        snapshot.save_snapshot(workload, file)
    except Exception as error:
        raise CrosspathError(
            f"{spec.name}: its data could not be saved for the workers: {describe(error)}",
            "Inputs have to be picklable, and TMPDIR needs room for the weights.",
        ) from error
