"""One submodule as a workload of its own, on the inputs that the whole model gives it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from crosspath.base.errors import CrosspathError, suggest
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs, Workload


@contextlib.contextmanager
def first_inputs(modules: dict[str, nn.Module]) -> Iterator[dict[str, Inputs]]:
    """Filled with a copy of what each is first called with."""
    found: dict[str, Inputs] = {}

    def keeper(name: str) -> Callable[..., None]:
        def keep(_: nn.Module, args: Any, kwargs: Any) -> None:
            if name not in found:
                found[name] = map_tensors(Inputs(args, kwargs), lambda t: t.detach().clone())

        return keep

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(keeper(name), with_kwargs=True))
        yield found


def narrowed(workload: Workload, name: str, with_inputs: bool) -> Workload:
    """Without inputs, it is for a snapshot to fill."""
    known = dict(workload.module.named_modules(remove_duplicate=False))
    if name not in known:
        children = ", ".join(child for child, _ in workload.module.named_children()) or "none"
        raise CrosspathError(
            f"there is no submodule {name!r}.{suggest(name, known)}",
            f"Those at the top are: {children}.",
        )
    if not with_inputs:
        return Workload(known[name], Inputs(()))
    # The call may change the submodule's state, which is to stay as it was built.
    untouched, given = copy.deepcopy(known[name]), workload.inputs.fresh()
    with first_inputs({name: known[name]}) as found, torch.no_grad():
        workload.module(*given.args, **given.kwargs)
    if name not in found:
        raise CrosspathError(
            f"the model does not call its submodule {name}.", "Name one inside it, or around it."
        )
    return Workload(untouched, found[name])
