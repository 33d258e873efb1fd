"""Settles a model's calls in its builder, and sends them through what a path compiled."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn

from crosspath.models.workload import captured, snapshot
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.export.dynamic_shapes import input_signature
from crosspath.paths.transforms.submodules import repeated_blocks
from crosspath.records.artifacts import Artifacts, ModelTraits
from crosspath.records.checks import Step
from crosspath.records.measurements import CallChecks
from crosspath.records.row import PassResult
from crosspath.runtime import requests
from crosspath.runtime.requests import MakeReference
from crosspath.verify.check_call import check_calls, check_replays
from crosspath.worker.builder import BuiltModel, make_reference
from crosspath.worker.runner import Runner
from crosspath.worker.sweeps import describe_calls


def find_traits(built: BuiltModel, request: requests.FindTraits) -> ModelTraits:
    workload, model, found = built.workload, replace(built.info), ModelTraits()
    calls = workload.calls
    if request.infer and not calls and (resized := _resized_tokens(workload)):
        calls = [call for call in resized if _runs(workload, call)]
        snapshot.load_snapshot(workload, built.snapshot, "cpu")  # the calls may have changed it
        found.is_inferred = bool(calls)
    spec = built.info.spec
    found.counts = [1] * len(calls)
    if spec.kind == "captured" and (seen := captured.load_counts(spec)):
        found.counts, found.traffic.shapes = seen
    example = input_signature(workload, workload.inputs)
    if calls and all(input_signature(workload, call) != example for call in calls):
        workload.calls = [workload.inputs.fresh(), *calls]  # one graph has to take them all
        found.counts.insert(0, 0)
        snapshot.save_snapshot(workload, built.snapshot)
    if workload.calls:
        describe_calls(model, workload, ())
        swept = built.info.step_labels
        found.labels = swept + model.step_labels[len(swept) :]
        found.dynamic_axes = model.dynamic_axes
    layers = list(workload.module.modules())
    found.has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in layers)
    found.has_linear_layers = any(type(x).__name__ in ("Linear", "Conv1D") for x in layers)
    found.has_blocks = bool(repeated_blocks(workload.module))
    found.layers = tuple(repeated_blocks(workload.module, to_compile=False))
    return found


def make_example_reference(built: BuiltModel, request: requests.MakeExampleReference) -> Artifacts:
    built.workload.calls = []  # loading the snapshot brings them back
    return make_reference(built, MakeReference(request.device, request.reference))


def send_calls(
    runner: Runner, request: requests.SendCalls
) -> tuple[PassResult[CallChecks], bool, int]:
    reference, traits = runner.model.reference(request.reference), request.traits
    steps = [Step(label=label) for label in traits.labels]
    found = PassResult(CallChecks(steps=steps, dynamic_axes=traits.dynamic_axes))
    runner.compiled.reset()
    calls = itertools.chain(check_calls(runner, reference), check_replays(runner, reference))
    for step, call in zip(itertools.cycle(steps), calls):
        vars(step).update(vars(call.result))
        if step.is_finding:
            return found, True, runner.compiled.compiles()
    runner.compiled.reset()
    facts = runner.compiled.facts()
    found.notices = [each for each in facts.notices if each.code == "recompile-limit"]
    return found, facts.took_effect, runner.compiled.compiles()


def _resized_tokens(workload: Workload) -> list[Inputs]:
    """If the inputs are token IDs and masks: more and shorter rows, and then one longer row."""
    given = workload.inputs.tensors()
    is_text = all(x.ndim == 2 and not (x.is_floating_point() or x.is_complex()) for x in given)
    if not given or not is_text or len({x.shape for x in given}) > 1 or min(given[0].shape) < 1:
        return []
    batch, length = given[0].shape

    def resized(rows: int, columns: int) -> Inputs:
        def cycled(x: Tensor) -> Tensor:
            return x[torch.arange(rows) % batch][:, torch.arange(columns) % length].contiguous()

        return map_tensors(workload.inputs, cycled)

    if length == 1:  # a decode step
        return []
    # No two of the sizes are equal, or export might take their axes for one.
    shorter = max(length * 2 // 3, 3)
    return [resized(batch + 1 + (batch + 1 == shorter), shorter), resized(1, length + 5)]


def _runs(workload: Workload, inputs: Inputs) -> bool:
    try:
        with torch.no_grad():
            workload.module(*inputs.fresh().args, **inputs.fresh().kwargs)
    except Exception:  # the model does not take that size, so nobody will send it
        return False
    return True
