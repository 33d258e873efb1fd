"""Writes a script that builds the user's own model, for a fault that no part of it shows."""

import base64
import inspect
import io
import math
import re
from pathlib import Path

import torch
from torch import Tensor

from crosspath.commands.reduce.records import Witness
from crosspath.commands.reduce.worker.replay import Replay
from crosspath.commands.reduce.worker.script import DIFFERENT, precision_lines
from crosspath.models.workload.function import Function
from crosspath.models.workload.training import GRADIENT
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import CannotTell, Repro
from crosspath.records.checks import OutputCheck
from crosspath.records.path_info import EAGER
from crosspath.verify.judge import FLOORS
from crosspath.verify.precision import storage_dtype

_SCRIPT = '''"""{title} This exits with 1 for as long as that holds.

It imports the model's own code, {name}, because the fault was not shown without it.
"""
import base64, copy, importlib, inspect, io, random, sys
from importlib.metadata import version
{imports}

sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))  # 1 is for the fault
sys.path[:0] = {folders}
saved = base64.b64decode({saved!r})
calls = torch.load(io.BytesIO(saved), weights_only=False)  # each call's inputs

def seed(number):
    random.seed(number), numpy.random.seed(number), torch.manual_seed(number)

def build():
    """A copy of its own, the module that holds its data, and the arguments that belong to it."""
    sys.modules.pop({name!r}, None)
    seed({seed})
    source = importlib.import_module({name!r})
    seed({seed})
    model, args, *_ = source.{function}(**{params!r})
    self, own = model, {{place: args[place] for place in {places}}}
    if not isinstance(model, torch.nn.Module):
        self, found = torch.nn.Module(), inspect.getclosurevars(model)
        named = dict(zip(inspect.signature(model).parameters, args))
        for name, value in (found.globals | found.nonlocals | named).items():
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, value)
    return model, self{prepared}, own

def compiled(*inputs):
{compiled}

def tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {{}})).values()
    return [tensor for part in value for tensor in tensors(part)]

def step(function, self, own, number):
    """The first output or the loss, and the value in question."""
    inputs, gradients = copy.deepcopy(calls[number - 1]), []
    for place, argument in own.items():
        inputs.insert(place, argument)
{body}

def error(actual, expected):
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = (x.cpu().double().nan_to_num(1e30, 2e30, -2e30) for x in (actual, expected))
    gap, size = (torch.linalg.vector_norm(x, {order}) for x in (actual - expected, expected))
    return float(gap / size if size else gap)

eager, eager_self, eager_own = build()
model, self, own = build()
print(*(f"{{name}} {{version(name)}}" for name in {packages}), sep=", ")
{ending}
if differ:
    print("{different}")
    sys.exit(1)
'''
_BY_VALUE = """{start}for number in range(1, len(calls) + 1):
    eager_self.load_state_dict(self.state_dict())  # so that rounding does not add up
    expected = step(eager, eager_self, eager_own, number)
    actual = step(compiled, self, own, number){moving}
print({label!r}, "is off by", error(actual[1], expected[1]), "at step", number){guard}
differ = error(actual[1], expected[1]) > {limit:.1e}"""
_SAME_DRAWS = """
if error(actual[0], expected[0]) > {limit:.1e}:
    print("The outputs differ too, so the two may not have drawn the same random numbers.")
    sys.exit(2)"""
_BY_RAISING = """def raises(function, self, own):
    try:
        for number in range(1, len(calls) + 1):
            step(function, self, own, number)
    except Exception as error:
        return repr(error)

expected, actual = raises(eager, eager_self, eager_own), raises(compiled, self, own)
print("eager raises:", expected, "compiled raises:", actual, sep="\\n")
differ = (expected is None) != (actual is None)"""
_BY_SLOPE = """def slope(function, self, own):
    \"\"\"That of the loss along a gradient, over what the gradient says, with one seed.\"\"\"
    start, weight = copy.deepcopy(self.state_dict()), {value}
    def moved(by):
        self.load_state_dict(start)
        weight.data += by
        return step(function, self, own, 1)
    gradient = moved(0)[1]
    by = 0.01 * weight.detach().norm() * gradient / gradient.norm()
    return float((moved(by)[0] - moved(-by)[0]) / (2 * by * gradient).sum())

expected, actual = slope(eager, eager_self, eager_own), slope(compiled, self, own)
print("the slope over its gradient is", expected, "in eager, and compiled", actual)
differ = abs(actual - 1) > 0.03 > abs(expected - 1)"""
_BACKWARD = """ends = [t for t in output if t.requires_grad]
noise = torch.Generator().manual_seed(0)
loss = sum((t * torch.randint(1, 9, t.shape, generator=noise).to(t) / 8).sum() for t in ends)
self.zero_grad()
loss.backward()"""


def whole_script(replay: Replay, witness: Witness, repro: Repro, culprit: str) -> str:
    model, fault = replay.model, replay.fault
    spec, workload, target = model.loader.spec, model.workload, model.target
    if spec.kind not in ("file", "module") or spec.submodule or model.case.quantize:
        raise CannotTell("it would need crosspath to build this model")
    calls = [_by_position(workload, call) for call in replay.calls]
    torch.save(calls, saved := io.BytesIO())
    name, folders = spec.source, list(spec.import_path[:1])
    if spec.kind == "file":
        name, folders = Path(spec.source).stem, list(dict.fromkeys(spec.import_path[:2]))
    example = model.reference().expected(1)
    wrong = [check for check in witness.checks if check.status == "wrong" and not example.raises]
    # A gradient that is zero in theory would go on differing once the fault is gone.
    check = next((c for c in wrong if c.name not in example.scales), next(iter(wrong), None))
    places = [*workload.module.bound.arguments] if isinstance(workload.module, Function) else []
    value, order = "None", "2"
    if check is None or (fault.trial and fault.trial.eager_raises):
        check, ending = None, _BY_RAISING
    else:
        outputs = [n for n, v in example.eager.items() if isinstance(v, Tensor)]
        value = _expression(check.name, outputs, workload, replay.calls[0], places)
        order, limit = _limit(check, target.dtype)
        ending = _BY_SLOPE.format(value=value)
        if not fault.by_own_backward:
            ending = _comparing(replay, witness, check, limit)
    cast = storage_dtype(model.case.dtype, model.case.autocast)
    who = "Eager is the odd one" if culprit == EAGER else f"{culprit} is at fault"
    title = f"{who}: {check.name} differs." if check else f"{who}: only one of the two raises."
    return _SCRIPT.format(
        title=title.replace("\\", "/").replace('"', "'"),
        imports="\n".join([*repro.imports, "import numpy, torch", *precision_lines(target)]),
        name=name,
        folders=folders,
        saved=base64.b64encode(saved.getvalue()),
        seed=model.case.seed,
        function=spec.function,
        params=fault.artifacts.model.params,
        places=places,
        prepared=f'.to("{target.device}", {cast})' + (".train()" if workload.train else ""),
        compiled="\n".join(f"    {line}" for line in repro.lines),
        body="\n".join(f"    {line}" for line in _step(replay, check, value)),
        order=order,
        packages=["torch", *repro.packages],
        ending=ending,
        different=DIFFERENT,
    )


def _step(replay: Replay, check: OutputCheck | None, value: str) -> list[str]:
    target, trains = replay.model.target, replay.fault.artifacts.trains
    within = [f"torch.set_grad_enabled({trains})"]
    if target.autocast:
        within.append(f'torch.autocast("{target.device.type}", torch.{target.dtype})')
    if target.same_draws:
        within.append("torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)")
    lines = [
        "seed(number)",
        f"with {', '.join(within)}:",
        "    output = tensors(function(*inputs))",
    ]
    lines += _BACKWARD.splitlines() if replay.model.workload.train else []
    if check and check.name.startswith(GRADIENT):
        keep = "lambda g: None if g is None else gradients.append(g.clone())"
        lines = [f"hook = {value}.register_hook({keep})", *lines, "hook.remove()"]
        value = f"sum(gradients, torch.zeros_like({value}))"
    first = "loss" if replay.model.workload.train and replay.fault.by_own_backward else "output[0]"
    return [*lines, f"return {first}.detach(), {value}.detach().clone()"] if check else lines


def _comparing(replay: Replay, witness: Witness, check: OutputCheck, limit: float) -> str:
    start = moving = guard = ""
    if replay.fault.steps_in_full and replay.model.workload.train and replay.calls[1:]:
        start, moving = (
            "optimiser = torch.optim.AdamW(self.parameters())\n",
            "\n    optimiser.step()",
        )
    output = next((c for c in witness.checks if c.name.startswith("output")), None)
    if witness.same_draws and output and output.status == "ok" and output.max_allowed:
        guard = _SAME_DRAWS.format(limit=2 * output.max_allowed)
    return _BY_VALUE.format(start=start, moving=moving, label=check.name, guard=guard, limit=limit)


def _limit(check: OutputCheck, dtype: str) -> tuple[str, float]:
    """The norm that is furthest over its limit, and a figure between that limit and the error."""
    pairs = {"2": (check.rms_error, check.rms_allowed)}
    pairs["torch.inf"] = check.max_error, check.max_allowed
    known = [
        (e / most, norm, math.sqrt(e * most)) for norm, (e, most) in pairs.items() if e and most
    ]
    return max(known)[1:] if known else ("torch.inf", 4 * FLOORS[dtype])


def _expression(
    name: str, outputs: list[str], workload: Workload, inputs: Inputs, places: list[int]
) -> str:
    """How the script reaches a value, or the tensor whose gradient it is."""
    if name.startswith("output"):
        return f"output[{outputs.index(name) if name in outputs else 0}]"
    name = name.removeprefix(GRADIENT).removeprefix("input ").partition(" in backward pass")[0]
    if name.startswith("self."):
        return re.sub(r"\.(\d+)\b", r'.get_submodule("\1")', name)
    names = list(workload.arguments(inputs))
    if inputs.kwargs:
        names = list(inspect.signature(workload.module.forward).parameters)
    for place in places:
        names.insert(place, "")
    place = max(
        (at for at, n in enumerate(names) if name.startswith(n)), key=lambda at: len(names[at])
    )
    return f"inputs[{place}]{name.removeprefix(names[place])}"


def _by_position(workload: Workload, inputs: Inputs) -> list[object]:
    bound = inspect.signature(workload.module.forward).bind(*inputs.args, **inputs.kwargs)
    if inputs.kwargs:
        bound.apply_defaults()
        if any(name in bound.kwargs for name in inputs.kwargs):
            raise CannotTell("a script passes inputs by position, and the model needs keywords")
    return list(bound.args)
