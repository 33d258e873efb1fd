"""Which submodules to compile, when the whole model is not to be."""

import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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


def largest_submodules(
    module: nn.Module, qualifies: Callable[[str, nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Those that qualify and lie in none that does, by their dotted names."""
    for name, child in module.named_children():
        if qualifies(prefix + name, child):
            yield prefix + name, child
        else:
            yield from largest_submodules(child, qualifies, f"{prefix}{name}.")


def repeated_blocks(root: nn.Module, to_compile: bool = True) -> list[str]:
    """The outermost submodules that have layers of their own, and a sibling of their class."""

    def is_repeated(name: str, child: nn.Module) -> bool:
        siblings = root.get_submodule(name.rpartition(".")[0]).children()
        has_twin = sum(type(each) is type(child) for each in siblings) > 1
        is_called = type(child).forward is not nn.Module.forward
        is_usable = _is_written_out(child) if to_compile else is_called
        return has_twin and is_usable and bool(list(child.children()))

    return [name for name, _ in largest_submodules(root, is_repeated)]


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
    root, seen = workload.module, dict[nn.Module, Any]()

    def is_traceable(_: str, child: nn.Module) -> bool:
        return child in seen and _traces(child, *seen[child])

    def keep(child: nn.Module, args: Any, kwargs: Any) -> None:
        if child not in seen and _is_written_out(child):
            seen[child] = copy.deepcopy((args, kwargs))

    with _state_kept(workload), target.mixed_precision():
        with contextlib.ExitStack() as hooks:
            for child in root.modules():
                hooks.enter_context(child.register_forward_pre_hook(keep, with_kwargs=True))
            inputs = workload.inputs.fresh()
            root(*inputs.args, **inputs.kwargs)
        found = [name for name, _ in largest_submodules(root, is_traceable)]
    torch.compiler.reset()
    return found


@contextlib.contextmanager
def _state_kept(workload: Workload) -> Iterator[None]:
    start = Checkpoint(workload.module, workload.effects.state + workload.effects.python_state)
    yield
    start.restore()


def _traces(module: nn.Module, args: Any, kwargs: Any) -> bool:
    torch.compiler.reset()  # or many instances of a class would reach the recompile limit
    try:
        torch.compile(module, backend="eager", fullgraph=True)(*args, **kwargs)
    except Exception:  # whatever stops it, the submodule stays in eager
        return False
    return True


def joinable_layers(workload: Workload, target: Target) -> tuple[tuple[str, ...], ...]:
    """Plain linear layers that the example gives one unchanged tensor, and runs once each."""
    root = workload.module
    uses = Counter(id(weight) for _, weight in root.named_parameters(remove_duplicate=False))
    calls: list[tuple[str, Tensor, Tensor]] = []

    def hear(name: str, layer: nn.Module, args: Any) -> None:
        if args and isinstance(args[0], Tensor):
            calls.append((name, args[0], args[0].detach().sum()))

    with _state_kept(workload), contextlib.ExitStack() as hooks:
        for name, layer in root.named_modules():
            is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
            if is_plain and uses[id(layer.weight)] == 1:
                hooks.enter_context(layer.register_forward_pre_hook(partial(hear, name)))
        workload.step(root, workload.inputs.fresh(), target.mixed_precision())
    counts, groups = Counter(name for name, *_ in calls), defaultdict(list)
    for name, given, total in (each for each in calls if counts[each[0]] == 1):
        groups[id(given), float(total), name.rpartition(".")[0]].append(name)
    return tuple(tuple(names) for names in groups.values() if names[1:])
