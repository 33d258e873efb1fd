"""Which submodules to compile, when the whole model is not to be."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from crosspath.models.workload.module_state import Checkpoint
from crosspath.paths.contract import Target, Unsupported, Workload


def find_regions(workload: Workload, target: Target) -> list[str]:
    if target.transforms.regions is None:
        return []
    if target.transforms.regions == "blocks":
        found, lack = repeated_blocks(workload.module), "no block is repeated"
    else:
        found, lack = _without_breaks(workload, target), "no submodule compiles as one graph"
    if not found:
        raise Unsupported(lack)
    return found


def repeated_blocks(module: nn.Module, prefix: str = "") -> list[str]:
    """The outermost submodules that have layers of their own, and a sibling of their class."""
    classes = Counter(type(child) for child in module.children())
    found = []
    for name, child in module.named_children():
        if (
            classes[type(child)] > 1
            and _is_written_out(child)
            and any(True for _ in child.children())
        ):
            found.append(prefix + name)
        else:
            found += repeated_blocks(child, f"{prefix}{name}.")
    return found


def regions_snippet(module: nn.Module, names: list[str], arguments: str) -> str:
    by_parent = defaultdict(list)
    for name in names:
        by_parent[name.rpartition(".")[0]].append(name)
    parts = []
    for parent, own in by_parent.items():
        if len(own) > 1 and len(own) == len(list(module.get_submodule(parent).children())):
            parts.append(f"*model.get_submodule({parent!r}).children()")
        else:
            parts += [f"model.get_submodule({name!r})" for name in own]
    return f"for part in [{', '.join(parts)}]:\n    part.compile({arguments})\n"


def _is_written_out(module: nn.Module) -> bool:
    """Dynamo skips a frame of torch's own, so `compile()` would do nothing to such a layer."""
    return not type(module).forward.__module__.startswith("torch.")


def _without_breaks(workload: Workload, target: Target) -> list[str]:
    """The largest submodules that trace as one graph, on the inputs that they get in eager."""
    root, effects, seen = workload.module, workload.effects, dict[nn.Module, Any]()

    def traceable(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if child in seen and _is_written_out(child) and _traces(child, *seen[child]):
                yield prefix + name
            else:
                yield from traceable(child, f"{prefix}{name}.")

    def keep(child: nn.Module, args: Any, kwargs: Any) -> None:
        if child not in seen and _is_written_out(child):
            seen[child] = copy.deepcopy((args, kwargs))

    start, inputs = Checkpoint(root, effects.state + effects.python_state), workload.inputs.fresh()
    hooks = [child.register_forward_pre_hook(keep, with_kwargs=True) for child in root.modules()]
    with target.mixed_precision():
        root(*inputs.args, **inputs.kwargs)
        for hook in hooks:
            hook.remove()
        found = list(traceable(root, ""))
    start.restore()
    torch.compiler.reset()
    return found


def _traces(module: nn.Module, args: Any, kwargs: Any) -> bool:
    torch.compiler.reset()  # or many instances of a class would reach the recompile limit
    try:
        torch.compile(module, backend="eager", fullgraph=True)(*args, **kwargs)
    except Exception:  # whatever stops it, the submodule stays in eager
        return False
    return True
