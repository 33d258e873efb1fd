"""Builds a model, for every command, and writes the snapshot and references that others load."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from crosspath.base.cases import Case, Recipe
from crosspath.base.errors import CrosspathError, UnsupportedDtype, describe
from crosspath.base.notices import notice
from crosspath.base.records import StageListener
from crosspath.base.secrets import redact_settings
from crosspath.models.workload import quantised, snapshot
from crosspath.models.workload.function import takes_a_training_step
from crosspath.models.workload.making import Maker
from crosspath.models.workload.slots import read_slots
from crosspath.models.workload.training import mark_inputs
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Outcome, Workload
from crosspath.paths.contract import Target
from crosspath.runtime import memory
from crosspath.runtime.requests import building as requests
from crosspath.runtime.requests.building import Model, Plan
from crosspath.worker import precision, sources, sweep_calls
from crosspath.worker.devices import check_gpu, lasting_gpu_load, name_of, start_device
from crosspath.worker.handlers import handles
from crosspath.worker.judge import FLOORS, Expected, Tolerance, judge, worst_error
from crosspath.worker.oracle import Oracle
from crosspath.worker.reference import Reference
from crosspath.worker.sharding import read_sharding, refuse_effects
from crosspath.worker.text_reference import text_reference

_MORE_THAN_ANY_SNAPSHOT = 1 << 60


class Builder:
    """The rest of these are there once `build` has run."""

    maker: Maker
    workload: Workload
    model: Model
    snapshot: Path

    def __init__(self, enter: StageListener, case: Case) -> None:
        self.enter, self.case = enter, case

    def target_on(self, device: str) -> Target:
        chosen = precision.configure_torch(device, self.model.dtype)
        return Target(chosen, self.model.dtype, self.case.autocast, self.case.threads)


@handles
def open_builder(enter: StageListener, request: requests.OpenBuilder) -> Builder:
    return Builder(enter, request.case)


@handles
def list_params(builder: Builder, request: requests.ListParams) -> tuple[list[str], list[str]]:
    maker = Maker(builder.case.recipe, builder.case.seed)
    maker.open_config()
    return list(maker.params), list(maker.recipe.sizes or ())


@handles
def build(builder: Builder, request: requests.Build) -> Model:
    case, recipe = builder.case, builder.case.recipe
    _check_settings(case, request.devices)
    # A GPU takes seconds to start, and does not hold the GIL. The user's code may change
    # process-wide settings as it runs, so only a block is built meanwhile.
    aside = ThreadPoolExecutor(2)
    started = aside.map(start_device, request.devices if recipe.kind == "block" else ())
    sources.note_opened_files()
    maker = builder.maker = Maker(recipe, case.seed)
    device = "cpu" if request.snapshot else case.device
    steps = None
    if request.sweep is not None:
        workload, steps = sweep_calls.make_with_calls(maker, request.sweep)
    elif request.with_data:
        workload = maker.make(device)
    else:
        workload = maker.make(from_snapshot_of=_MORE_THAN_ANY_SNAPSHOT)
    if request.with_calls and (steps or not workload.calls):  # a sweep adds to the model's own
        workload.calls += maker.listed_calls()
    for call in workload.calls if workload.train else ():
        mark_inputs(workload.module, call.tensors())
    sharding = read_sharding(maker, workload, case.ranks) if case.ranks > 1 else None
    if request.with_data:
        _refuse_meta(workload, recipe)
        snapshot.cast(workload, precision.storage_dtype(case.dtype, case.autocast), device)
    model = builder.model = _describe(maker, workload, case)
    builder.workload, model.sharding = workload, sharding
    if steps is not None:
        sweep_calls.describe_calls(model, workload, steps)
    if case.quantize:
        _quantise(workload, model, case.quantize)
    if request.snapshot:
        fingerprint = aside.submit(snapshot.fingerprint, workload)
        _save(workload, recipe, request.snapshot)
        builder.snapshot, model.fingerprint = request.snapshot, fingerprint.result()
    list(started)
    return model


@handles
def make_plan(builder: Builder, request: requests.MakePlan) -> Plan:
    model, workload = builder.model, builder.workload
    if model.dtype == "tf32" and request.device == "cpu":
        raise UnsupportedDtype("TF32 exists only on NVIDIA GPUs; use --dtype float32 on the CPU")
    builder.enter("run")
    plan, target = (
        Plan(model, builder.snapshot, request.reference),
        builder.target_on(request.device),
    )
    if model.recipe.kind == "pt2":  # its graph has the device written into it
        workload = builder.maker.make(str(target.device))
    if target.on_gpu:
        gpu = torch.get_device_module(target.device)
        plan.free_gpu_bytes = gpu.mem_get_info()[0]
        plan.gpu_name = name_of(gpu.get_device_properties(target.device))
        if load := lasting_gpu_load(str(gpu.get_device_properties(target.device).uuid)):
            plan.notices.append(notice("disturbed", gpu_percent=load))
    plan.data_bytes = snapshot.data_bytes(workload)
    before = memory.resident_bytes()
    reference = reference_of(builder.maker, workload, plan.snapshot, target)
    peak = (
        torch.accelerator.max_memory_allocated() if target.on_gpu else memory.peak_bytes() - before
    )
    # The peak is the float64 run's, where everything is two to four times as large.
    plan.working_bytes = max(0, peak - snapshot.data_bytes(workload)) // 2
    if model.sharding:
        refuse_effects(model.recipe.name, reference.effects)
    reference.save(plan.reference)
    plan.notices += reference.notices()
    return plan


@handles
def make_quantised_plan(builder: Builder, request: requests.MakeQuantisedPlan) -> Plan:
    plain, target = request.unquantised, builder.target_on(request.device)
    plan = replace(plain, model=replace(plain.model))
    plan.snapshot, plan.reference = (plain.reference.with_suffix(s) for s in (".data", ".expected"))
    workload = Maker(plain.model.recipe, builder.case.seed).make(from_snapshot_of=plain.data_bytes)
    snapshot.load_snapshot(workload, plain.snapshot, str(target.device))
    _quantise(workload, plan.model, request.scheme)
    plan.model.fingerprint = snapshot.fingerprint(workload)
    snapshot.save_snapshot(workload, plan.snapshot)
    reference = reference_of(builder.maker, workload, plan.snapshot, target)
    reference.save(plan.reference)
    plan.notices = [*(n for n in plain.notices if n.code == "disturbed"), *reference.notices()]
    truth = Reference.load(plain.reference).expected(1).truth
    rounded: Outcome = {
        name: value
        for name, value in reference.expected(1).truth.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    checks = judge(rounded, Expected(truth, truth), Tolerance(target.dtype), 1)
    plan.quantization_error = worst_error([check for check in checks if check.name in rounded])
    if plan.quantization_error is not None:
        plan.notices.append(notice("quantised", error=plan.quantization_error))
    if request.scheme != "int4" and plan.quantization_error:
        # Activations are rounded too, and the least difference flips some of those roundings.
        plan.floor = max(plan.quantization_error, FLOORS[target.dtype])
    return plan


def reference_of(maker: Maker, workload: Workload, file: Path, target: Target) -> Reference:
    recipe = maker.recipe
    if recipe.decoding and recipe.decoding.generates:
        return text_reference(workload, recipe, maker.prompts, file, target)
    return Oracle(workload, file, target).reference()


def _check_settings(case: Case, devices: tuple[str, ...]) -> None:
    """The checks that need torch."""
    for device in devices:
        if device != "cpu":
            check_gpu(device, case.ranks)
    if case.compile_options:
        from crosspath.capture.internals.compile_options import CompileOptions

        CompileOptions(case.compile_options)


def _refuse_meta(workload: Workload, recipe: Recipe) -> None:
    if any(tensor.is_meta for tensor in tensors(read_slots(workload.module))):
        raise CrosspathError(
            f"{recipe.name} has weights on the meta device, which hold no values.",
            "Build it on the CPU.",
        )


def _describe(maker: Maker, workload: Workload, case: Case) -> Model:
    training = any(module.training for module in workload.module.modules())
    dtype = case.dtype or precision.dtype_as_built(workload)
    model = Model(
        maker.recipe, redact_settings(maker.params), dtype, "train" if training else "eval"
    )
    model.tokens, model.notices = workload.tokens, list(maker.notices)
    model.input_shapes = [_shape_of(tensor) for tensor in workload.inputs.tensors()]
    model.weight_bytes = quantised.stored_bytes(workload.module)
    sources.record_sources(model, case.recipe)
    if training and not workload.train and not takes_a_training_step(workload.module):
        model.notices.append(notice("training-mode"))
    return model


def _shape_of(tensor: Tensor) -> list[int]:
    return [tensor.numel()] if tensor.is_nested else list(tensor.shape)


def _quantise(workload: Workload, model: Model, scheme: str) -> None:
    swapped, layers = quantised.quantise(workload.module, scheme)
    if not swapped:
        raise CrosspathError(
            f"{model.recipe.name} has no linear layer to quantise.",
            "--quantize takes nn.Linear layers whose sizes are multiples of 16, or 32 for int4.",
        )
    quantised.prepare_all(workload.module)
    model.weight_bytes = quantised.stored_bytes(workload.module)
    if swapped < layers:
        model.notices = [*model.notices, notice("unquantised", left=layers - swapped, of=layers)]


def _save(workload: Workload, recipe: Recipe, file: Path) -> None:
    try:
        snapshot.save_snapshot(workload, file)
    except Exception as error:
        raise CrosspathError(
            f"{recipe.name}: its data could not be saved for the workers: {describe(error)}",
            "Inputs have to be picklable, and TMPDIR needs room for the weights.",
        ) from error
