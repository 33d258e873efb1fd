"""A survey finds a component's most costly kinds of call. The next run captures some of each."""

import math
import pickle
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import describe
from crosspath.base.frames import is_model_code, library_of
from crosspath.base.secrets import redact
from crosspath.base.stats import strata
from crosspath.capture.internals.module_calls import compiled_parts, forward_hooks
from crosspath.commands.tune.program.agent.returns import difference
from crosspath.commands.tune.program.records import PLAN_FILE, CallKind, PartOrder, PartReport
from crosspath.commands.watch.records import Component
from crosspath.models.workload import captured
from crosspath.models.workload.tree import leaves
from crosspath.models.workload.workload import Inputs, Workload, to_outcome
from crosspath.paths.standalone.part import (
    Outside,
    Part,
    Plan,
    describe_call,
    is_opaque,
    run_flat,
)
from crosspath.paths.standalone.swap import fingerprint, random_state_kept, stamper, weights_of

# Besides the smallest call and the largest. Fewer, if they would take more than this room.
_STRATA, _MOST_BYTES = 8, 128 * 10**6
# Each different number among the arguments makes another form.
_MOST_FORMS, _MOST_KINDS = 256, 3
_REPEATABLE = 1e-2
Shapes = tuple[tuple[int, ...], ...]
OnReturn = Callable[[Any, float], None]


@dataclass
class _Calls:
    """Those of one form."""

    seconds: list[float] = field(default_factory=list)
    counts: Counter[Shapes] = field(default_factory=Counter)
    # The numbers of the first two of each shape.
    numbers: defaultdict[Shapes, list[int]] = field(default_factory=lambda: defaultdict(list))
    largest_bytes: int = 1

    @property
    def cost(self) -> float:
        """A first call pays for a cold start, which no kind of call is to blame for."""
        return len(self.seconds) * statistics.median_low(self.seconds or [0.0])

    def as_kind(self, component_s: float) -> CallKind:
        by_size = sorted(self.counts, key=_size)
        count = min(max(_MOST_BYTES // self.largest_bytes - 2, 2), _STRATA)
        chosen = {by_size[0], by_size[-1], *strata({s: self.counts[s] for s in by_size}, count)}
        each = 1 if by_size[1:] else 2
        wanted = sorted(n for shapes in chosen for n in self.numbers[shapes][:each])
        first = min(numbers[0] for numbers in self.numbers.values())
        return CallKind(first, wanted, sum(self.seconds) / component_s)


class Survey:
    def __init__(self, module: nn.Module) -> None:
        self._report, self._calls = PartReport(_why_not(module)), 0
        self._forms: dict[Any, _Calls] = {}
        self._refusal: str | None = None
        self._seconds = 0.0
        self._stamp: object = None

    def on_call(self, module: nn.Module, args: Any, kwargs: Any) -> OnReturn | None:
        self._calls += 1
        if self._report.problem:
            return None
        calls = _Calls()
        try:
            form, call = describe_call(module, args, kwargs)
            if form in self._forms or len(self._forms) < _MOST_FORMS:
                calls = self._forms.setdefault(form, calls)
            calls.counts[shapes := _shapes(call.tensors)] += 1
            calls.numbers[shapes] = [*calls.numbers[shapes], self._calls][:2]
            calls.largest_bytes = max(calls.largest_bytes, sum(x.nbytes for x in call.tensors))
        except Exception as error:
            self._refusal = _in_words(error)

        def on_return(result: Any, seconds: float) -> None:
            calls.seconds.append(seconds)
            self._seconds += seconds
            try:
                before, self._stamp = self._stamp, stamper(weights_of(module))()
            except RuntimeError as error:
                self._report.problem = f"its weights cannot be followed: {describe(error)}"
                return
            if before not in (None, self._stamp):
                self._report.problem = "its weights or buffers change from call to call"

        return on_return

    def finish(self) -> PartReport:
        returned = [calls for calls in self._forms.values() if calls.seconds]
        if self._report.problem or not returned:
            return PartReport(self._report.problem or self._refusal or "none of its calls returned")
        returned.sort(key=lambda calls: -calls.cost)
        return PartReport(kinds=[calls.as_kind(self._seconds) for calls in returned[:_MOST_KINDS]])


class Capture:
    def __init__(self, module: nn.Module, component: Component, order: PartOrder) -> None:
        self._component, self._order, self._folder = component, order, Path(order.folder)
        self._report, self._calls = PartReport(), 0
        self._plan: Plan = {}
        self._saved: list[Shapes] = []
        # By form, since the first call that is wanted may come after others of its kind.
        self._seen = defaultdict[Any, Counter[Shapes]](Counter)
        self._changed = set[int]()

    def on_call(self, module: nn.Module, args: Any, kwargs: Any) -> OnReturn | None:
        self._calls += 1
        is_wanted = self._calls in self._order.wanted
        try:
            form, call = describe_call(module, args, kwargs)
        except Outside:
            return None
        if form in self._seen or len(self._seen) < _MOST_FORMS or is_wanted:
            self._seen[form][_shapes(call.tensors)] += 1
        if self._report.problem or not (form == self._plan["form"] if self._plan else is_wanted):
            return None
        given, holders = list(call.tensors), list(call.holders)
        opaque = [*map(is_opaque, holders)]
        copies = [_copy(tensor) for tensor in given] if is_wanted else []
        named = (
            [] if self._plan else Workload(module, Inputs(())).named_inputs(Inputs(args, kwargs))
        )

        def on_return(result: Any, seconds: float) -> None:
            try:
                output = call.node(result)
                held = zip(holders, opaque, strict=True)
                results = output, tuple(None if skip else call.items(each) for each, skip in held)
                if not self._plan:
                    self._save_model(module, form, results, given, named)
                if results != self._plan["results"]:
                    raise Outside("what its calls return or change differs in more than tensors")
                if is_wanted:
                    self._save_call(copies, given)
                    self._replay(module, copies, call.tensors[len(given) :])
            except Exception as error:
                self._report.problem = _in_words(error)

        return on_return

    def finish(self) -> PartReport:
        if self._report.problem or not self._saved:
            return PartReport(self._report.problem or "its calls were others in the second run")
        sizes, seen = Counter[int](), self._seen[self._plan["form"]]
        for shapes, count in seen.items():
            sizes[_size(shapes)] += count
        captured.save_counts(self._folder, [*map(_size, self._saved)], sizes, len(seen))
        verified = [
            [each[0] if len(set(each)) == 1 else None for each in zip(*own, strict=True)]
            for own in zip(*self._saved, strict=True)
        ]
        plan = self._plan | {"shapes": verified, "changed": sorted(self._changed)}
        try:
            (self._folder / PLAN_FILE).write_bytes(pickle.dumps(plan))
        except (pickle.PicklingError, AttributeError) as error:
            return PartReport(f"a class in its calls cannot be found again: {describe(error)}")
        return self._report

    def _save_model(
        self, module: nn.Module, form: Any, results: Any, given: list[Tensor], named: Any
    ) -> None:
        if not given:
            raise Outside("it is given no tensor")
        texts = (leaf for _, leaf in leaves((form, results)) if isinstance(leaf, str))
        if any(
            captured.is_prose(text) or redact(text) != text for text in texts if text != form[1]
        ):
            raise Outside("it is given text, or returns some, which its files would hold")
        names = {id(leaf): re.sub(r"\W+", "_", name).strip("_") for name, leaf in reversed(named)}
        devices = [str(tensor.device) for tensor in given]
        self._plan = {
            "name": self._component.name,
            "label": self._folder.name,
            "form": form,
            "results": results,
            "names": [names.get(id(tensor), f"tensor_{n}") for n, tensor in enumerate(given)],
            "device": self._component.device,
            "devices": devices,
            "inference": torch.is_inference_mode_enabled(),
            "inference_tensors": [x.detach().contiguous().is_inference() for x in given],
        }
        self._folder.mkdir()
        captured.save_model(Part(module, self._plan), self._folder)
        self._report.weights = fingerprint(module)

    def _replay(self, module: nn.Module, given: list[Tensor], made: list[Tensor]) -> None:
        """Candidates are judged against the part, so the part is judged against the real call."""
        with torch.no_grad(), random_state_kept(self._plan):
            again = run_flat(module.forward, self._plan, given)
        got, real = (to_outcome(leaves(list(each), "output")) for each in (again, made))
        if why := difference(got, real, _REPEATABLE)[0]:
            raise Outside(f"a second call gives another result, as if it were random: {why}")

    def _save_call(self, before: list[Tensor], after: list[Tensor]) -> None:
        for number, (old, new) in enumerate(zip(before, after, strict=True)):
            if old.shape != new.shape:
                raise Outside("it changes the shape of an argument")
            if not torch.isclose(old, new, 0, 0, equal_nan=True).all():
                self._changed.add(number)
        captured.save_call(Inputs(tuple(before)), self._folder, len(self._saved), {})
        self._saved.append(_shapes(before))


def _why_not(module: nn.Module) -> str | None:
    if compiled_parts(module):
        return "the program compiles it already"
    if "forward" in vars(module) or forward_hooks(module):
        return "it has a hook, or its forward has been replaced"
    hooks = (hook for part in module.modules() for hook in forward_hooks(part))
    files = (hook.__code__.co_filename for hook in hooks if hasattr(hook, "__code__"))
    if any(is_model_code(file) and not library_of(file) for file in files):
        return "a hook of yours is inside it, which a graph would not run"
    return None


def _copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def _shapes(tensors: list[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, Outside) else describe(error)
