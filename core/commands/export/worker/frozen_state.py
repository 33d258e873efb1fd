"""Python state outside the module's own attributes, which an exported graph would freeze."""

import sys
from typing import Any

from torch import Tensor, nn

from crosspath.base.errors import Unsupported
from crosspath.base.frames import is_model_code, library_of
from crosspath.models.workload.module_state import Checkpoint
from crosspath.verify.check_call import check_call
from crosspath.worker.runner import Runner

# A few random bits can agree by chance.
_CALLS_IF_RANDOM = 8


def refuse_frozen_state(runner: Runner) -> None:
    if counter := _changing_number(runner):
        raise Unsupported(
            f"{counter} changes from call to call in Python, and the file would freeze it"
        )
    if output := _frozen_output(runner):
        raise Unsupported(
            f"{output} differs from run to run in eager, and the graph gives the same each time"
        )


def _changing_number(runner: Runner) -> str | None:
    """One that a second call changes too, unlike the size of a lazy cache."""
    workload, seen = runner.workload, []
    start = Checkpoint(workload.module, workload.effects.state)
    for _ in range(2):
        workload.step(workload.module, workload.inputs.fresh(), runner.target.mixed_precision())
        start.restore()
        seen.append(_shared_numbers(workload.module))
    return next((name for name, value in seen[0].items() if seen[1].get(name) != value), None)


def _shared_numbers(module: nn.Module) -> dict[str, str]:
    """The attributes of the user's own classes, and the globals of their files."""
    owners: list[Any] = []
    for kind in {type(layer) for layer in module.modules()}:
        source = sys.modules.get(kind.__module__)
        file = getattr(source, "__file__", None)
        if file and is_model_code(file) and not library_of(file):
            owners += [kind, source]
    return {
        f"{owner.__name__}.{name}": repr(value)
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, int | float)
    }


def _frozen_output(runner: Runner) -> str | None:
    """As when the model draws from Python's or NumPy's generator."""
    expected, outcomes = runner.model.reference().expected(1), []
    for _ in range(_CALLS_IF_RANDOM if expected.random else 0):
        runner.compiled.reset()
        outcomes.append(check_call(runner, runner.workload.inputs.fresh(), expected).outcome)
    runner.compiled.reset()
    for name in sorted(expected.random):
        first, *others = (outcome.get(name) for outcome in outcomes)
        if all(_is_same(first, other) for other in others):
            return name
    return None


def _is_same(a: Any, b: Any) -> bool:
    return a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b
