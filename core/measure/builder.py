"""The worker that builds a model once, and writes its snapshot and its references."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from crosspath import machine
from crosspath.errors import CrosspathError, describe
from crosspath.measure import fitting, memory, precision
from crosspath.measure.judge import FLOORS, Expected, Tolerance, judge, worst_error
from crosspath.measure.plans import Model, Plan
from crosspath.measure.reference import Oracle, Reference
from crosspath.models.workload import quantised, snapshot
from crosspath.models.workload.making import Maker
from crosspath.models.workload.recipe import Recipe
from crosspath.models.workload.slots import read_slots
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Outcome, Workload
from crosspath.paths.contract import Target
from crosspath.ranks.declared import read_sharding, refuse_effects
from crosspath.settings import Settings
from crosspath.workers.messages import StageListener, Unsupported

_BUSY_GPU_PERCENT = 10


def check_settings(settings: Settings) -> None:
    """The checks that need torch."""
    for device in settings.devices:
        if device != "cpu":
            _check_gpu(device, settings.ranks)
    if settings.compile_options:
        from crosspath.capture.compile_options import CompileOptions

        CompileOptions(settings.compile_options)


def describe_model(maker: Maker, workload: Workload, settings: Settings) -> Model:
    training = any(module.training for module in workload.module.modules())
    dtype = settings.dtype or precision.dtype_as_built(workload)
    model = Model(maker.recipe, maker.params, dtype, "train" if training else "eval")
    model.tokens, model.notes = workload.tokens, list(maker.notes)
    if training and not workload.train:
        model.warnings.append(
            "the module is in training mode; call .eval() on it if you mean inference"
        )
    return model


def quantise_as_asked(workload: Workload, model: Model, settings: Settings) -> None:
    if not settings.quantize:
        return
    swapped, layers = quantised.quantise(workload.module, settings.quantize)
    if not swapped:
        raise CrosspathError(
            f"{model.recipe.name} has no linear layer to quantise.",
            "--quantize takes nn.Linear layers whose sizes are multiples of 16, or 32 for int4.",
        )
    quantised.prepare_all(workload.module)
    model.quantize, model.weight_bytes = settings.quantize, quantised.stored_bytes(workload.module)
    if swapped < layers:
        left = f"{layers - swapped} of {layers} linear layers are left whole, for their odd sizes"
        model.notes = [*model.notes, left]


class Builder:
    def __init__(self, enter: StageListener, recipe: Recipe, settings: Settings) -> None:
        self._enter, self._recipe, self._settings = enter, recipe, settings

    def build(self, file: Path) -> Model:
        settings = self._settings
        check_settings(settings)
        self._file = file
        # A GPU takes seconds to start, and so does hashing large weights. Neither holds the GIL.
        aside = ThreadPoolExecutor(2)
        # Not beside the user's code, which may change process-wide settings as it runs.
        ours = self._recipe.kind == "block"
        started = aside.map(_start_device, settings.devices if ours else ())
        self._maker = Maker(self._recipe, settings.seed)
        self._workload = workload = self.make()
        if any(tensor.is_meta for tensor in tensors(read_slots(workload.module))):
            raise CrosspathError(
                f"{self._recipe.name} has weights on the meta device, which hold no values.",
                "Build it on the CPU.",
            )
        ranks = settings.ranks
        sharding = read_sharding(self._maker, workload, ranks) if ranks > 1 else None
        snapshot.cast(workload, precision.storage_dtype(settings.dtype, settings.autocast), "cpu")
        fingerprint = aside.submit(snapshot.fingerprint, workload)
        try:
            snapshot.save_snapshot(workload, file)
        except Exception as error:
            raise CrosspathError(
                f"{self._recipe.name}: its data could not be saved for the workers: "
                f"{describe(error)}",
                "Inputs have to be picklable, and TMPDIR needs room for the weights.",
            ) from error
        self._model = model = describe_model(self._maker, workload, settings)
        model.fingerprint, model.sharding = fingerprint.result(), sharding
        list(started)
        model.weight_bytes = sum(p.numel() * p.element_size() for p in workload.module.parameters())
        return model

    def plan(self, device: str, reference_file: Path) -> Plan:
        dtype, workload = self._model.dtype, self._workload
        if dtype == "tf32" and device == "cpu":
            raise Unsupported("TF32 exists only on NVIDIA GPUs; use --dtype float32 on the CPU")
        self._enter("run")
        plan = Plan(self._model, device, self._file, reference_file)
        target = Target(precision.configure_torch(device, dtype), dtype, self._settings.autocast)
        if self._recipe.kind == "pt2":  # its graph has the device written into it
            workload = self._maker.make(str(target.device))
        if plan.on_gpu:
            gpu = torch.get_device_module(target.device)
            plan.free_gpu_bytes = gpu.mem_get_info()[0]
            load = machine.gpu_load(str(gpu.get_device_properties(target.device).uuid))
            if load and load > _BUSY_GPU_PERCENT:
                plan.warnings.append(f"disturbed: the GPU was {load}% busy before this run began")
        plan.data_bytes = snapshot.data_bytes(workload)
        before = memory.resident_bytes()
        reference = Oracle(workload, self._file, target).reference()
        peak = (
            torch.accelerator.max_memory_allocated()
            if plan.on_gpu
            else memory.peak_bytes() - before
        )
        # The peak is the float64 run's, where everything is two to four times as large.
        plan.working_bytes = max(0, peak - snapshot.data_bytes(workload)) // 2
        if sharding := self._model.sharding:
            refuse_effects(self._recipe.name, reference.effects)
            if not plan.on_gpu:  # each further rank is a process that loads the whole model
                each = fitting.IDLE_WORKER_BYTES + plan.data_bytes
                plan.working_bytes += (sharding.ranks - 1) * each
        reference.save(reference_file)
        plan.notes += reference.remarks()
        if self._settings.quantize:
            plan.quantised = self._quantised_plan(plan, reference, target)
        return plan

    def _quantised_plan(self, plain: Plan, unquantised: Reference, target: Target) -> Plan:
        files = (plain.reference.with_suffix(suffix) for suffix in (".quantised", ".expected"))
        plan = replace(plain, model=replace(plain.model))
        plan.snapshot, plan.reference = files
        workload = self._maker.make(from_snapshot_of=plain.data_bytes)
        snapshot.load_snapshot(workload, self._file, str(target.device))
        quantise_as_asked(workload, plan.model, self._settings)
        plan.model.fingerprint = snapshot.fingerprint(workload)
        snapshot.save_snapshot(workload, plan.snapshot)
        reference = Oracle(workload, plan.snapshot, target).reference()
        reference.save(plan.reference)
        plan.notes, truth = reference.remarks(), unquantised.expected(1).truth
        rounded: Outcome = {
            name: value
            for name, value in reference.expected(1).truth.items()
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        checks = judge(rounded, Expected(truth, truth), Tolerance(target.dtype), 1)
        plan.quantization_error = worst_error([check for check in checks if check.name in rounded])
        if plan.model.quantize != "int4" and plan.quantization_error:
            # Activations are rounded too, and the least difference flips some of those roundings.
            plan.floor = max(plan.quantization_error, FLOORS[target.dtype])
        return plan

    def make(self) -> Workload:
        return self._maker.make()


def _start_device(device: str) -> None:
    torch.ones(8, device=device).sum()


def _check_gpu(device: str, ranks: int) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kind, built_for = device.partition(":")[0], torch.accelerator.current_accelerator()
        is_built = built_for is not None and built_for.type == kind
        count = (
            torch.accelerator.device_count() if is_built and torch.accelerator.is_available() else 0
        )
    if not count:
        why = "torch sees no GPU" if is_built else f"this torch was built without {kind.upper()}"
        said = f" ({describe(caught[0].message)})" if caught else ""  # type: ignore[arg-type]
        raise CrosspathError(
            f"the device {device} is not available: {why}{said}.",
            "Use --device cpu; `crosspath doctor` says what works here.",
        )
    first = int(device.partition(":")[2] or 0)
    if first >= count:
        raise CrosspathError(
            f"there is no device {device}.", f"The last GPU here is {kind}:{count - 1}."
        )
    if first + ranks > count:
        raise CrosspathError(
            f"--ranks {ranks} needs {ranks} GPUs from {device} on, and torch sees {count - first}.",
            "Give fewer ranks, or use --device cpu.",
        )
