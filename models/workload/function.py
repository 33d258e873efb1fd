"""Any callable as a module, whose data is all that the callable can reach."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from crosspath.base.frames import is_model_code, library_of
from crosspath.models.workload.module_state import Checkpoint, read_slots
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Inputs

# As arguments these are part of the model, and not inputs to copy for each call.
_STATEFUL = (nn.Module, Optimizer, torch.amp.GradScaler, torch.optim.lr_scheduler.LRScheduler)
_DEEPEST, _LONGEST_CONTAINER = 6, 1000


class _Held(NamedTuple):
    name: str
    value: Any
    # Puts something else in its place.
    put: Callable[[Any], None]


class Function(nn.Module):
    """Its modules, tensors and optimisers' state are slots here, and it follows their changes."""

    def __init__(self, function: Callable[..., Any], inputs: Inputs) -> None:
        super().__init__()
        given = [*enumerate(inputs.args), *inputs.kwargs.items()]
        self.training = False
        self.label = getattr(function, "__name__", type(function).__name__)
        self.bound = _Bound(function, {k: v for k, v in given if isinstance(v, _STATEFUL)})
        held = self._held()
        for name, value, _ in held:
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, name, value)
            elif isinstance(value, Tensor):
                self.register_buffer(name, value)
        # Workers run under no_grad.
        self.trains = any(isinstance(each.value, Optimizer) for each in held) or bool(
            {"backward", "autograd"} & _names_in(getattr(function, "__code__", None))
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        merged = list(args)
        for place, value in self.bound.arguments.items():
            if isinstance(place, int):
                merged.insert(place, value)
            else:
                kwargs[place] = value
        if self.trains:
            with torch.enable_grad():
                return self.bound.function(*merged, **kwargs)
        return self.bound.function(*merged, **kwargs)

    def argument_names(self) -> list[str]:
        return [n for i, n in enumerate(self.bound.names()) if i not in self.bound.arguments]

    def start(self, inputs: Inputs) -> None:
        """For a worker's copy. An optimiser makes its state in its first step, so that is taken.

        The model is then put back, so that step 1 is the program's own first step.
        """
        for name, value, put in self._held():
            # A function that was pickled by name has found its module's own globals again.
            if not isinstance(value, Optimizer) and hasattr(self, name):
                put(getattr(self, name))
        optimisers = [each for each in self._held() if isinstance(each.value, Optimizer)]
        if any(not each.value.state for each in optimisers):
            fresh, slots = inputs.fresh(), read_slots(self).items()
            with torch.no_grad():
                start = Checkpoint(
                    self, [n for n, v in slots if all(map(_can_be_filled, tensors(v)))]
                )
                self(*fresh.args, **fresh.kwargs)
                start.restore()
        for name, optimiser, _ in optimisers:
            vars(self)[name] = [optimiser.state[p] for _, p in _parameters(optimiser)]

    def slot_replaced(self, name: str, old: Any, new: Any) -> None:
        if old is new or not isinstance(old, Tensor | list):
            return
        for held in self._held():
            if isinstance(held.value, Optimizer):
                if held.name == name:
                    vars(self)[name] = _refill(held.value, new)
                elif isinstance(old, Tensor):
                    _repoint(held.value, old, new)
            elif held.value is old:
                held.put(new)

    def python_numbers(self) -> list[Callable[[], None]]:
        """Learning rates, a scheduler's count, and the counters that the step can reach."""
        found: list[Callable[[], None]] = []
        for _, value, put in self.bound.reach() if self.trains else ():
            if isinstance(value, int | float):
                found.append(functools.partial(put, value))
            for group in value.param_groups if isinstance(value, Optimizer) else ():
                for key, setting in group.items():
                    if isinstance(setting, Tensor):
                        found.append(functools.partial(_fill, setting, setting.clone()))
                    elif isinstance(setting, float | tuple):
                        found.append(functools.partial(group.__setitem__, key, setting))
        return found

    def _held(self) -> list[_Held]:
        found: list[_Held] = []
        names: dict[int, str] = {}
        taken = {"bound", "label", "trains", "training", *dir(Function)}
        for name, value, put in self.bound.reach():
            if isinstance(value, int | float):
                continue
            if id(value) not in names:
                name = re.sub(r"\W", "_", name)
                while name in taken:
                    name += "_"
                taken.add(names.setdefault(id(value), name))
            found.append(_Held(names[id(value)], value, put))
        return found


class _Bound:
    """The callable and its fixed arguments. Being callable keeps it from being taken for data."""

    def __init__(self, function: Callable[..., Any], arguments: dict[Any, Any]) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self) -> None: ...

    def names(self) -> list[str]:
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except (TypeError, ValueError):
            return []
        return [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]

    def reach(self) -> Iterator[_Held]:
        names: dict[Any, str] = dict(enumerate(self.names()))
        seen: set[int] = set()
        for key, value in self.arguments.items():
            put = functools.partial(self.arguments.__setitem__, key)
            yield from _reach(_Held(names.get(key, f"arg_{key}"), value, put), seen, 0)
        yield from _reach(_Held("function", self.function, _fixed), seen, 0)


def as_module(model: Any, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    if isinstance(model, nn.Module):
        return model, inputs
    return Function(model, inputs), free_inputs(inputs)


def free_inputs(inputs: Inputs) -> Inputs:
    return Inputs(
        tuple(value for value in inputs.args if not isinstance(value, _STATEFUL)),
        {key: value for key, value in inputs.kwargs.items() if not isinstance(value, _STATEFUL)},
    )


def _can_be_filled(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return is_plain and 0 not in tensor.stride()


def _fill(tensor: Tensor, content: Tensor) -> None:
    tensor.copy_(content)


def _fixed(_: Any) -> None:
    """A place that cannot be changed."""


def _reach(held: _Held, seen: set[int], depth: int) -> Iterator[_Held]:
    if isinstance(held.value, nn.Module | Optimizer):
        yield held
    elif isinstance(held.value, Tensor | int | float):
        if held.put is not _fixed:
            yield held
    elif id(held.value) not in seen and depth < _DEEPEST:
        seen.add(id(held.value))
        for part in _parts(held.name, held.value):
            yield from _reach(part, seen, depth + 1)


def _parts(name: str, value: Any) -> Iterator[_Held]:
    def items(holder: Any, keys: Any, prefix: str = "") -> Iterator[_Held]:
        if len(keys) <= _LONGEST_CONTAINER:
            for key in keys:
                can_change = hasattr(holder, "__setitem__")
                put = functools.partial(holder.__setitem__, key) if can_change else _fixed
                yield _Held(f"{prefix}{key}", holder[key], put)

    if inspect.ismethod(value):
        yield from (_Held("model", value.__self__, _fixed), _Held(name, value.__func__, _fixed))
    elif isinstance(value, functools.partial):
        yield from (_Held(name, value.func, _fixed), *items(value.keywords, list(value.keywords)))
        for index, argument in enumerate(value.args):
            yield _Held(f"arg_{index}", argument, functools.partial(_put_argument, value, index))
    elif inspect.isfunction(value):
        code = value.__code__
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                put = functools.partial(setattr, cell, "cell_contents")
                yield _Held(variable, cell.cell_contents, put)
        if is_model_code(code.co_filename) and not library_of(code.co_filename):
            yield from items(value.__globals__, sorted(_names_in(code) & value.__globals__.keys()))
    elif isinstance(value, dict):
        yield from items(value, [k for k in value if isinstance(k, str | int)], f"{name}_")
    elif isinstance(value, list | tuple):
        yield from items(value, range(len(value)), f"{name}_")
    elif hasattr(value, "__dict__") and not (inspect.ismodule(value) or inspect.isclass(value)):
        yield from items(vars(value), list(vars(value)))
        if inspect.isfunction(call := inspect.getattr_static(value, "__call__", None)):
            yield _Held(name, call, _fixed)


def _put_argument(partial: Any, index: int, value: Any) -> None:
    args = (*partial.args[:index], value, *partial.args[index + 1 :])
    partial.__setstate__((partial.func, args, partial.keywords, vars(partial)))


def _names_in(code: CodeType | None) -> set[str]:
    if code is None:
        return set()
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def _parameters(optimiser: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
    return [(group, p) for group in optimiser.param_groups for p in group["params"]]


def _repoint(optimiser: Optimizer, old: Tensor, new: Tensor) -> None:
    for group in optimiser.param_groups:
        group["params"][:] = [new if p is old else p for p in group["params"]]
    if old in optimiser.state:
        optimiser.state[new] = optimiser.state.pop(old)


def _refill(optimiser: Optimizer, states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """In the optimiser's own dicts. The step count stays where the optimiser wants it."""
    for (group, p), state in zip(_parameters(optimiser), states, strict=True):
        own = optimiser.state[p]
        step = own.get("step")
        own.update(state)
        if isinstance(step, Tensor) and "step" in state:
            on_device = group.get("capturable") or group.get("fused")
            own["step"] = step.copy_(state["step"]).to(p.device if on_device else "cpu")
    return [optimiser.state[p] for _, p in _parameters(optimiser)]


def takes_a_training_step(module: nn.Module) -> bool:
    return isinstance(module, Function) and module.trains
