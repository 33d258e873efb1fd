"""Puts faster functions in the place of a module's `forward`, each for the calls of one plan."""

import copy
import functools
import hashlib
import logging
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from crosspath.paths.standalone.importable import be_importable
from crosspath.paths.standalone.part import (
    Outside,
    Part,
    Plan,
    as_returned,
    describe_call,
    run_flat,
)

LOG = logging.getLogger("apply")
REGISTRIES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
Flat = Callable[..., Sequence[Tensor]]


def weights_of(module: torch.nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def stamper(weights: Sequence[Tensor]) -> Callable[[], list[int]]:
    """What it gives changes when one of them is written to, cast or moved."""
    versioned = [x for x in weights if not x.is_inference()]
    return lambda: [x.data_ptr() for x in weights] + [x._version for x in versioned]


def fingerprint(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in weights_of(module):
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def own_part(module: torch.nn.Module, plan: Plan) -> Part:
    """A copy to compile and change, which shares the weights' memory."""
    be_importable()
    shared: dict[int, Any] = {id(x): x.detach() for x in module.buffers()}
    for weight in module.parameters():
        shared[id(weight)] = torch.nn.Parameter(weight.detach(), weight.requires_grad)
    # Dynamo keeps graphs and sizes by a function's name, so each part has a function of its own.
    code = Part.forward.__code__.replace(co_name=f"forward_{plan['label']}")
    forward = types.FunctionType(code, Part.forward.__globals__)
    return type("Part", (Part,), {"forward": forward})(copy.deepcopy(module, shared), plan)


def random_state_kept(plan: Plan) -> Any:
    device = torch.device(plan["device"])
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def warm_up(function: Flat, plan: Plan, calls: Sequence[Sequence[Tensor]]) -> None:
    """In the program's modes, which Dynamo guards. A second call records a CUDA graph."""
    for tensors in [*calls] * 2:
        given = []
        for tensor, is_inference in zip(tensors, plan["inference_tensors"], strict=True):
            with torch.inference_mode(is_inference):
                given.append(tensor.clone())
        with torch.inference_mode(plan["inference"]), torch.no_grad():
            function(*given)


class ModuleState:
    """Notices a write to a weight, and a submodule, hook or attribute that is set anew."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.weights = weights_of(module)
        self.stamped = stamper(self.weights)
        self.stamp = self.stamped()
        # A write through `.data`, as in merging a LoRA, leaves no stamp. A few values show it.
        plain = [x.detach() for x in self.weights if x.ndim and x.numel() and not x.is_sparse]
        self.probes = [
            [x[(-1,) * (x.ndim - 1)][-2:] for x in plain if (x.dtype, x.device) == kind]
            for kind in {(x.dtype, x.device) for x in plain}
        ]
        self.values = self.probed()
        self.attributes = [vars(each) for each in module.modules()]
        self.registries = [own[name] for own in self.attributes for name in REGISTRIES]
        self.were = [[each.copy() for each in live] for live in (self.attributes, self.registries)]

    def probed(self) -> list[bytes]:
        return [torch.cat(each).cpu().view(torch.uint8).numpy().tobytes() for each in self.probes]

    def has_changed(self) -> bool:
        if self.stamped() != self.stamp or self.probed() != self.values:
            return True
        try:
            if [self.attributes, self.registries] == self.were:
                return False
            if self.registries != self.were[1] or not all(map(kept, self.were[0], self.attributes)):
                return True
        except (RuntimeError, ValueError):  # two arrays were compared
            return True
        self.were[0] = [each.copy() for each in self.attributes]
        return False


def kept(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """A first call may add attributes, and another part's swap adds its `forward`."""
    forward = now.get("forward")
    is_ours = forward is before.get("forward") or is_swap(forward)
    return is_ours and before == {name: now.get(name) for name in before}


class Route:
    """`fast` takes the calls of its plan that were verified."""

    def __init__(self, plan: Plan, fast: Flat) -> None:
        self.plan, self.fast, self.calls = plan, fast, 0

    def check(self, tensors: Sequence[Tensor], needs_gradients: bool) -> None:
        plan = self.plan
        for name, shape, tensor in zip(plan["names"], plan["shapes"], tensors, strict=True):
            for fixed, size in zip(shape, tensor.shape, strict=True):
                if fixed != size and fixed is not None:
                    raise Outside(f"{name} is {list(tensor.shape)}, and {list(shape)} was verified")
        if plan["changed"] and needs_gradients:
            raise Outside("it changes an argument in place, and needs gradients")

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        given = [tensor.detach().contiguous() for tensor in tensors]
        with torch.no_grad():
            made = self.fast(*given)
            for number in self.plan["changed"]:
                if given[number].data_ptr() != tensors[number].data_ptr():
                    tensors[number].copy_(given[number])
        self.calls += 1
        return made


class Swap:
    """A module's `forward`. Its own takes the calls that no route does."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        functools.update_wrapper(self, module.forward)  # callers read its signature
        self.module, self.name, self.original = module, name, module.forward
        self.weights = weights_of(module)
        self.routes: list[Route] = []
        self.original_calls = 0
        vars(module)["forward"] = self
        self.as_it_was = ModuleState(module)

    @property
    def swapped_calls(self) -> int:
        return sum(route.calls for route in self.routes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            form, call = describe_call(self.module, args, kwargs)
            route = self.route_for(form)
            made = self.take(route, call.tensors)
        except Outside as why:
            self.original_calls += 1
            if self.original_calls == 1:
                said = "%s: a call goes to the original module, as %s. Later ones are only counted."
                LOG.warning(said, self.name, why)
            return self.original(*args, **kwargs)
        return as_returned(route.plan, call, made)

    def __reduce__(self) -> Any:
        """A copy of the module may get other weights, so it has its own `forward` again."""
        return getattr, (self.module, "forward")

    def route_for(self, form: Any) -> Route:
        for route in self.routes:
            if route.plan["form"] == form:
                return route
        raise Outside("its arguments or its mode are not those that were verified")

    def take(self, route: Route, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        sources = (*tensors, *self.weights)
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
        route.check(tensors, needs_gradients)
        if self.as_it_was.has_changed():
            raise Outside("its weights, submodules, hooks or attributes have changed")
        if needs_gradients:
            return Recomputed.apply(self.original, route, len(tensors), *sources)
        return route.run(tensors)


def is_swap(forward: Any) -> bool:
    """Not by its class, since each run of an apply.py makes that anew."""
    return hasattr(forward, "swapped_calls")


def add_route(module: torch.nn.Module, plan: Plan, fast: Flat) -> Route:
    swap: Any = module.forward if is_swap(module.forward) else Swap(module, plan["name"])
    swap.routes.append(route := Route(plan, fast))
    return route


class Recomputed(torch.autograd.Function):
    """Many programs leave gradients on and never ask for one. The original gives those that do."""

    @staticmethod
    def forward(
        context: Any, original: Any, route: Route, count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """The call has the first `count` of the tensors, and the rest are the weights."""
        context.original, context.plan, context.weights = original, route.plan, tensors[count:]
        context.count = count
        context.save_for_backward(*tensors)
        return tuple(route.run(tensors[:count]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors[: context.count]
        given = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in saved]
        with torch.enable_grad():
            made = run_flat(context.original, context.plan, given)
            pairs = zip(made, gradients, strict=True)
            total = sum((x * gradient).sum() for x, gradient in pairs if x.requires_grad)
        sources = [*given, *context.weights]
        wanted = [tensor for tensor in sources if tensor.requires_grad]
        found = iter(torch.autograd.grad(torch.as_tensor(total), wanted, allow_unused=True))
        return None, None, None, *(next(found) if x.requires_grad else None for x in sources)
