"""Finds what a call changes, by comparing values before and after."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from crosspath.base.frames import calling_site, file_and_line
from crosspath.models.workload.module_state import read_slots
from crosspath.models.workload.tree import Structure, leaves, map_tensors
from crosspath.models.workload.workload import Effects, Inputs, Workload


def find_effects(workload: Workload, calls: list[Inputs], run: Callable[[Inputs], None]) -> Effects:
    """Has `run` make each of `calls`, at least two, and watches the module and the inputs."""
    before = _module_state(workload.module)
    inputs: set[int] = set()
    objects: set[str] = set()
    changed: set[str] = set()
    reshaped: set[str] = set()
    changed_later: set[str] = set()
    reshapes = None
    for number, call in enumerate(calls):
        given = [(tensor, tensor.clone()) for tensor in call.tensors()]
        names = workload.input_names(call)
        structures = {name: Structure(value) for name, value in workload.arguments(call).items()}
        run(call)
        objects |= {name for name, structure in structures.items() if structure.has_changed()}
        held = dict(workload.named_inputs(call))
        inputs |= {
            index
            for index, (now, was) in enumerate(given)
            if held.get(names[index]) is now and not same_values(now, was)
        }
        for structure in structures.values():  # the same call may come again
            structure.restore()
        if not reshapes and any(now.shape != before.shape for now, before in given):
            reshapes = _where_reshaped(workload, call, [before for _, before in given], run)
        after = _module_state(workload.module)
        for name in before | after:
            layout, values = before.get(name, ([], []))
            new_layout, new_values = after.get(name, ([], []))
            if layout != new_layout:
                reshaped.add(name)
            elif all(map(same_values, values, new_values)):
                continue
            changed.add(name)
            if number:
                changed_later.add(name)
        before = after
    # A slot that takes its form on the first call and then rests is a lazy cache, not state.
    return Effects(
        inputs=tuple(sorted(inputs)),
        state=tuple(sorted(changed - reshaped)),
        python_state=tuple(sorted(reshaped & changed_later)),
        accumulates=bool(changed_later),
        reshapes=reshapes,
        objects=tuple(sorted(objects)),
    )


def _where_reshaped(
    workload: Workload, call: Inputs, before: list[Tensor], run: Callable[[Inputs], None]
) -> str:
    shapes, remade = [tensor.shape for tensor in before], iter(before)
    inputs = map_tensors(call, lambda _: next(remade).clone())
    sites: list[tuple[str, tuple[str, int] | None]] = []
    given = list(zip(workload.input_names(inputs), inputs.tensors(), shapes, strict=True))

    class Watching(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            sites.extend((name, calling_site()) for name, now, shape in given if now.shape != shape)
            return result

    with Watching():
        run(inputs)
    name, site = sites[0] if sites else ("", None)
    where = file_and_line(site) if site else "the model"
    return f"{where} changes the shape of the input {name} in place"


def _module_state(module: nn.Module) -> dict[str, tuple[list[Any], list[Tensor]]]:
    state = {}
    for slot, value in read_slots(module).items():
        held = list(leaves(value))
        layout = [(name, _layout(leaf)) for name, leaf in held]
        state[slot] = layout, [_keepsake(leaf) for _, leaf in held if isinstance(leaf, Tensor)]
    return state


def _layout(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return leaf.tobytes() if isinstance(leaf, numpy.ndarray) else repr(leaf)


def _keepsake(tensor: Tensor) -> Tensor:
    """A copy. Weights are large and seldom change, so their row sums stand in for them."""
    if type(tensor) is nn.Parameter and tensor.ndim > 1 and tensor.dtype.itemsize > 1:
        return tensor.sum(-1)
    return tensor.clone()


def same_values(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    return a.shape == b.shape and (a.equal(b) or bool(((a == b) | (a != a) & (b != b)).all()))
