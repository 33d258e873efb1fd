"""A function is a model too."""

import functools

import pytest
import torch
from torch import nn

import crosspath
from crosspath.models.workload import snapshot
from crosspath.models.workload.function import as_module
from crosspath.models.workload.module_state import Checkpoint, read_slots
from crosspath.models.workload.workload import Inputs, Workload

STEP = """
def build():
    net = nn.Linear(4, 4)
    optimiser = torch.optim.AdamW(net.parameters(), 0.1)

    def step(x):
        loss = net(x).square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step, (torch.randn(3, 4),)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_training_step_is_judged_with_its_weights_and_its_optimisers_state(project, device):
    project.write("step.py", STEP)
    (row,) = crosspath.run("step.py", paths="torch:eager", device=device, progress=False).results
    assert (row.status, row.reference) == ("ok", "float64"), row.reason
    judged = {check.name for check in row.outputs}
    assert {"output", "self.net.weight", "self.optimiser[0]['exp_avg']"} <= judged
    assert row.latency_ms and [found.kind for found in row.breaks].count("optimiser") == 2


def test_compare_takes_a_function_and_leaves_the_callers_objects_alone():
    def step(net, optimiser, x):
        net(x).sum().backward()
        optimiser.step()
        optimiser.zero_grad()

    net = nn.Linear(4, 4)
    before, optimiser = net.weight.clone(), torch.optim.Adam(net.parameters())
    arguments = (net, optimiser, torch.ones(4))
    (row,) = crosspath.compare(step, arguments, paths="eager", progress=False).results
    assert (row.model, row.status) == ("step", "ok") and row.notice("keeps-state")
    assert net.weight.equal(before) and not optimiser.state


class Scaler:
    def __init__(self):
        self.by = torch.full((4,), 2.0)

    def __call__(self, x):
        return x @ self.by


def closure():
    by = torch.full((4,), 2.0)
    return lambda x: x @ by


@pytest.mark.parametrize(
    "function",
    [closure(), Scaler(), Scaler().__call__, functools.partial(torch.dot, torch.full((4,), 2.0))],
    ids=["closure", "object", "method", "partial"],
)
def test_the_tensors_that_a_callable_holds_follow_a_cast(function):
    workload = Workload(*as_module(function, Inputs((torch.ones(4),))))
    snapshot.cast(workload, torch.float64)
    result = workload.module(*workload.inputs.args)
    assert (result.dtype, result.item()) == (torch.float64, 8.0)


@torch.no_grad()
def test_a_step_starts_from_the_same_state_after_each_reset():
    scope = {"torch": torch, "nn": nn}
    exec(STEP, scope)
    step, args = scope["build"]()
    workload = Workload(*as_module(step, Inputs(args)))
    module = workload.module
    module.start(workload.inputs)
    snapshot.cast(workload, torch.float64)
    start, losses = Checkpoint(module, read_slots(module)), []
    for _ in range(2):
        losses.append([module(*workload.inputs.args).item() for _ in range(3)])
        start.restore()
    assert losses[0] == losses[1] and len(set(losses[0])) == 3
