"""Finds each line that stops `torch.export`, by getting past one after another.

A fix is tried for real: the line is rewritten in this process, and has to give eager's results.
Without one, the line is given what it gave in eager, which is only a way to see what comes next.
"""

import contextlib
import functools
import linecache
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from crosspath.base.errors import describe
from crosspath.base.frames import calling_site, file_and_line, raising_sites
from crosspath.base.notices import Notice, notice
from crosspath.capture.internals.names import OpOverload
from crosspath.models.workload.tree import map_tensors, tensors
from crosspath.models.workload.workload import Inputs
from crosspath.paths.eager import TorchCallable
from crosspath.paths.export import flatten
from crosspath.runtime.requests import FindObstacles
from crosspath.verify.check_call import CompiledWorkload, check_call
from crosspath.verify.judge import Expected
from crosspath.worker.branch_rewrites import Site, rewrites_of
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel
from crosspath.worker.trials import load_trial

_BUDGET_S, _MOST_OBSTACLES = 45.0, 20
_TO_PYTHON = (
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"),
    *("equal", "allclose", "is_nonzero"),
)
_NO_FAKE = re.compile(r"no fake impl|register_fake|attempted to run this operator with Meta")
# A line, and the name of a function that it calls.
Call = tuple[Site, str]


def find(context: WorkerContext, request: FindObstacles) -> list[Notice]:
    search, found = _Search(LoadedModel(context, request.artifacts)), list[Notice]()
    end = time.monotonic() + _BUDGET_S
    while (error := search.export()) and len(found) < _MOST_OBSTACLES and time.monotonic() < end:
        obstacle, is_past = search.get_past(error)
        found.append(obstacle)
        if not is_past:
            break
    if not found:
        return []
    fixed = all(each.figures["fix"] for each in found)
    return [*found, notice("obstacles-end", count=len(found), exports=not error, fixed=fixed)]


class _Replaying(TorchFunctionMode):
    """In eager it records what calls give. While tracing, it hands that to the pinned ones."""

    def __init__(self) -> None:
        self.recorded: defaultdict[Call, list[Any]] = defaultdict(list)
        self.pinned: set[Call] = set()
        self.is_recording = False
        # While tracing: the calls whose result, or its size, is not known; and the latest op.
        self.unknown: list[Call] = []
        self.latest: tuple[Any, Any, Call] | None = None
        self.counts = Counter[Call]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (site := calling_site()):
            return func(*args, **(kwargs or {}))
        call = site, getattr(func, "__name__", "")
        self.counts[call] += 1
        if self.is_recording:
            result = func(*args, **(kwargs or {}))
            is_python = call[1] in _TO_PYTHON
            self.recorded[call].append(result if is_python else map_tensors(result, _outline))
            return result
        if call in self.pinned and (values := self.recorded[call]):
            value = values[min(self.counts[call], len(values)) - 1]
            return value if call[1] in _TO_PYTHON else _zeros(value)
        self.latest = func, args, call
        if call[1] in _TO_PYTHON:
            self.unknown.append(call)
        result = func(*args, **(kwargs or {}))
        if _has_open_size(result) and not _has_open_size(args):
            self.unknown.append(call)
        return result


class _Search:
    def __init__(self, model: LoadedModel) -> None:
        self._workload, self._target = model.workload, replace(model.target, enter=lambda _: None)
        self._eager = TorchCallable(self._workload, self._target, self._workload.module)
        self._subject = CompiledWorkload(
            self._workload, self._target, self._eager, model.tolerance, False
        )
        trials = map(load_trial, getattr(model.artifacts.trials, "inputs", []))
        self._inputs: list[tuple[Inputs, Expected]] = [
            (self._workload.inputs, model.reference().expected(1)),
            *(pair for pair in trials if not pair[1].raises),
        ]
        self._mode, self._fixes = _Replaying(), contextlib.ExitStack()
        self._record()

    def export(self) -> BaseException | None:
        self._mode.unknown, self._mode.latest = [], None
        try:
            with self._listening():
                flatten.export(self._workload, self._workload.inputs, self._target)
        except Exception as error:
            return error.__cause__ or error
        return None

    def get_past(self, error: BaseException) -> tuple[Notice, bool]:
        site, mode = _site_of(error), self._mode
        unknown = [call for call in reversed(mode.unknown) if call not in mode.pinned]
        here = next((call for call in unknown if call[0] == site), None)
        if _NO_FAKE.search(str(error)) and mode.latest and mode.latest[2] not in mode.pinned:
            return self._give_a_fake(*mode.latest), True
        is_unknown = isinstance(error, GuardOnDataDependentSymNode)
        if (call := here or (unknown[0] if unknown and is_unknown else None)) is None:
            return self._notice(site, "other", describe(error).partition(" (at ")[0]), False
        for kind, condition, fix, rewriting in rewrites_of(site) if site and is_unknown else ():
            with contextlib.ExitStack() as trial:
                trial.enter_context(rewriting)
                if self._is_right() and not _is_at(self.export(), site):
                    self._fixes.enter_context(trial.pop_all())
                    self._record()
                    return self._notice(site, kind, condition, fix), True
        mode.pinned.add(call)
        kind = "branch" if call[1] == "__bool__" else "number" if call[1] in _TO_PYTHON else "size"
        return self._notice(call[0], kind, linecache.getline(*call[0]).strip()), True

    def _give_a_fake(self, op: Any, args: Any, call: Call) -> Notice:
        first, results = next(iter(tensors(args)), None), self._mode.recorded[call]
        is_alike = first is not None and all(result == _outline(first) for result in results)
        name = op.name() if isinstance(op, OpOverload) else str(op).replace(".", "::", 1)
        if not (is_alike and args[0] is first):
            self._mode.pinned.add(call)
            return self._notice(call[0], "fake", name)
        fix = f"torch.library.register_fake({name!r}, lambda x, *_, **__: torch.empty_like(x))"
        exec(fix, {"torch": torch})
        return self._notice(call[0], "fake", name, fix)

    def _notice(self, site: Site | None, kind: str, detail: str, fix: str | None = None) -> Notice:
        line = site and file_and_line(site)
        inputs = len(self._inputs)
        return notice("obstacle", line=line, kind=kind, detail=detail, fix=fix, inputs=inputs)

    def _is_right(self) -> bool:
        for inputs, expected in self._inputs:
            result = check_call(self._subject, inputs, expected, is_made_up=True).result
            self._eager.reset()
            if result.status not in ("ok", "unverified"):
                return False
        return True

    def _record(self) -> None:
        self._mode.recorded.clear()
        self._mode.is_recording = True
        with self._listening():
            self._eager.call(self._eager.bind(self._workload.inputs.fresh()))
        self._eager.reset()
        self._mode.is_recording = False

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        """Entered inside `forward`, so that it hears each call before export's own modes do."""
        module, forward = self._workload.module, self._workload.module.forward

        @functools.wraps(forward)
        def listened_to(*args: Any, **kwargs: Any) -> Any:
            self._mode.counts.clear()
            with self._mode:
                return forward(*args, **kwargs)

        vars(module)["forward"] = listened_to
        try:
            yield
        finally:
            vars(module)["forward"] = forward


class _Outline(tuple[Any, ...]):
    """A tensor's shape, dtype and device."""


def _outline(tensor: Tensor) -> _Outline:
    return _Outline((tuple(tensor.shape), tensor.dtype, tensor.device))


def _zeros(value: Any) -> Any:
    if isinstance(value, _Outline):
        return torch.zeros(value[0], dtype=value[1], device=value[2])
    return tuple(map(_zeros, value)) if isinstance(value, tuple | list) else value


def _has_open_size(value: Any) -> bool:
    return any(isinstance(n, torch.SymInt) for tensor in tensors(value) for n in tensor.shape)


def _site_of(error: BaseException) -> Site | None:
    return sites[-1] if (sites := raising_sites(error)) else None


def _is_at(error: BaseException | None, site: Site | None) -> bool:
    return error is not None and _site_of(error) == site
