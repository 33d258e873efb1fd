"""Swaps a part's winner into the running program, and checks it against the original."""

import functools
import pickle
import runpy
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import Unsupported, reason_for
from crosspath.commands.tune.program.agent.returns import difference
from crosspath.commands.tune.program.agent.sampling import OnReturn
from crosspath.commands.tune.program.records import PLAN_FILE, PartOrder, PartReport
from crosspath.commands.watch.agent.components import Meter
from crosspath.models.workload import captured
from crosspath.models.workload.tree import leaves
from crosspath.models.workload.workload import Effects, Inputs, Outcome, Workload, to_outcome
from crosspath.paths.standalone.part import Outside, Part, Plan, describe_call
from crosspath.paths.standalone.swap import (
    Flat,
    Route,
    add_route,
    own_part,
    random_state_kept,
    warm_up,
)
from crosspath.records.case import ModelSpec

# Every call is checked until checking has taken this much longer than the program itself.
_CHECKING_S = 20.0
# Each run would make another class `Outside`, and a module's routes have to share one.
_run_once = functools.cache(runpy.run_path)


class Swapping:
    """With no winner to swap in, it only warms the original up, as a winner would be."""

    def __init__(self, module: nn.Module, order: PartOrder, meter: Meter) -> None:
        self._order, self._meter, self._report = order, meter, PartReport()
        self._route: Route | None = None
        self._plan: Plan = {}
        self._checking_s, self._calls = 0.0, 0
        try:
            self._plan = plan = pickle.loads(Path(order.folder, PLAN_FILE).read_bytes())
            saved = captured.load_calls(ModelSpec(plan["name"], "captured", order.folder))
            calls = [[*map(Tensor.to, call.args, plan["devices"])] for call in saved]
            with random_state_kept(plan):
                self._original = Part(module, plan) if not order.how else own_part(module, plan)
                # Beside a swap, the original only checks it, and is not timed.
                warm_up(self._original, plan, calls[:1] if order.how else calls)
                self._route = _swap_in(module, plan, order, calls) if order.how else None
        except Exception as error:
            self._report.problem = f"it could not be swapped in: {reason_for(error)}"
        if self._route and order.tolerance:
            self._fast, self._route.fast = self._route.fast, self._checked

    def on_call(self, module: nn.Module, args: Any, kwargs: Any) -> OnReturn | None:
        self._calls += 1
        try:
            form, _ = describe_call(module, args, kwargs)
        except Outside:
            return None
        return self._add_time if form == self._plan.get("form") else None

    def _add_time(self, result: Any, seconds: float) -> None:
        self._report.seconds += seconds

    def finish(self) -> PartReport:
        return replace(self._report, swapped_calls=self._route.calls if self._route else 0)

    def _checked(self, *tensors: Tensor) -> Sequence[Tensor]:
        report, started = self._report, time.perf_counter()
        if report.problem or self._checking_s > _CHECKING_S + self._meter.work_s:
            return self._fast(*tensors)
        copies = [tensor.clone() for tensor in tensors]
        made = self._fast(*tensors)
        with self._meter.off_the_clock():
            assert self._order.tolerance
            original = self._outcome(self._original(*copies), copies)
            why, error = difference(self._outcome(made, tensors), original, self._order.tolerance)
            report.checked_calls += 1
            if why:
                report.problem = f"it differs from the original on its call {self._calls}: {why}"
            elif error is not None:
                report.error = max(error, report.error or 0.0)
        self._checking_s += time.perf_counter() - started
        return made

    def _outcome(self, made: Sequence[Tensor], given: Sequence[Tensor]) -> Outcome:
        changed = [(self._plan["names"][at], given[at]) for at in self._plan["changed"]]
        return to_outcome([*leaves(list(made), "output"), *changed])


def _swap_in(module: nn.Module, plan: Plan, order: PartOrder, calls: list[list[Tensor]]) -> Route:
    if order.how == "apply":
        return _run_once(order.source)["swap_in"](module, plan["label"])
    part = own_part(module, plan)
    if order.how == "lines":
        names: dict[str, Any] = {"model": part, "args": tuple(calls[0]), "kwargs": {}}
        exec(order.source, names)
        fast = names["fast"]
    else:
        fast = _as_module(part, plan, order, calls)
    warm_up(fast, plan, calls)
    return add_route(module, plan, fast)


def _as_module(part: Part, plan: Plan, order: PartOrder, calls: list[list[Tensor]]) -> Flat:
    """Only now are the paths imported, whose packages a program's environment may lack."""
    from crosspath.paths.contract import Target
    from crosspath.paths.transforms.buckets import prepare_padded
    from crosspath.paths.transforms.precision import transform_lines

    case, dtype = pickle.loads(Path(order.source).read_bytes())
    given = [Inputs(tuple(tensor.clone() for tensor in call)) for call in calls]
    workload = Workload(part, given[0], given, Effects(inputs=tuple(plan["changed"])))
    target = Target.of(case, torch.device(plan["device"]), dtype)
    exec(transform_lines(case.transforms, target.device, dtype), {"torch": torch, "model": part})
    with torch.inference_mode(False), torch.no_grad():
        stand_in = prepare_padded(
            resolve_name(case.path.module).prepare, workload, target
        ).as_module()

    def fast(*tensors: Tensor) -> Sequence[Tensor]:
        try:
            return stand_in.forward(*tensors)
        except (Unsupported, IndexError) as error:
            raise Outside(error) from error

    return fast
