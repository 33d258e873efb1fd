"""`watch --capture`: saves a program's models as they are first called, and some of their calls."""

import atexit
import contextlib
import itertools
import os
import re
import shutil
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import CrosspathError, describe
from crosspath.base.frames import library_of
from crosspath.commands.watch.agent.components import Meter
from crosspath.commands.watch.agent.rank import own_rank
from crosspath.commands.watch.records import Captured, Component, Event
from crosspath.models.workload import captured
from crosspath.models.workload.captured import fillers
from crosspath.models.workload.function import as_module, free_inputs
from crosspath.models.workload.tree import form, leaves
from crosspath.models.workload.workload import Inputs

MOST_MODELS, MOST_CALLS, MOST_OF_ONE_SHAPE = 16, 8, 2
# Past these, a model's calls are no longer looked at, and no longer saved.
MOST_CALLS_SEEN, MOST_CALL_BYTES = 1000, 256 * 10**6
_TELL_EVERY_S = 1.0


@dataclass
class _Model:
    record: Captured
    training: bool
    # The strings that it holds itself, which a call may have to match.
    own_text: set[str] = field(default_factory=set)
    pid: int = field(default_factory=os.getpid)
    calls_seen: int = 0
    call_bytes: int = 0
    shapes: Counter[tuple[str, ...]] = field(default_factory=Counter)
    # In elements: of each call that was saved, and how many calls had each size.
    saved_sizes: list[int] = field(default_factory=list)
    sizes: Counter[int] = field(default_factory=Counter)
    calls_made: int = 0
    component: Component | None = None

    @property
    def is_full(self) -> bool:
        return (
            self.record.failure is not None
            or self.pid != os.getpid()  # after a fork, its files are the parent's to write
            or self.calls_seen >= MOST_CALLS_SEEN
        )


class Capturer:
    def __init__(self, folder: Path, tell: Callable[[Event], None]) -> None:
        self._folder, self._tell = folder, tell
        self._models: dict[tuple[int, int, bool], _Model] = {}
        self._counts = {True: 0, False: 0}
        self._every: list[_Model] = []
        self._meter, self._told_at = Meter(), time.monotonic()
        # By thread: the outermost module that is running, and since when.
        self._running: dict[int, tuple[nn.Module, Component, float]] = {}
        atexit.register(self.tell_counts)

    def on_eager_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # A transform in a DataLoader's worker is no part of the model.
        if torch.utils.data.get_worker_info() is not None:
            return
        component = self._meter.component_of(module)
        with self._meter.off_the_clock():
            if model := self._on_call(module, Inputs(tuple(args), dict(kwargs)), compiled=False):
                model.component = component
        if component:
            self._running[threading.get_ident()] = module, component, self._meter.now(component)

    def on_eager_return(self, module: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if (running := self._running.get(threading.get_ident())) and running[0] is module:
            self._meter.count(*self._running.pop(threading.get_ident())[1:])

    def tell_counts(self) -> None:
        self._told_at, work_s = time.monotonic(), self._meter.work_s
        for model in self._every:
            if not model.record.calls or model.pid != os.getpid():
                continue
            record = replace(model.record, calls_made=model.calls_made)
            if (component := model.component) and work_s:
                record = replace(record, component=component.name, share=component.seconds / work_s)
            if record != model.record:
                model.record, folder = record, Path(record.folder)
                self._tell(Event(captured=record))
                with contextlib.suppress(CrosspathError):  # the calls then weigh the same
                    captured.save_counts(folder, model.saved_sizes, model.sizes, len(model.shapes))

    def on_compiled_call(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether it is the program's. Ops such as `torch.cond` compile functions of torch's."""
        code = None if isinstance(function, nn.Module) else getattr(function, "__code__", None)
        if code and library_of(code.co_filename) == "torch":
            return False
        self._on_call(function, Inputs(tuple(args), dict(kwargs)), compiled=True)
        return True

    def _on_call(self, target: Any, inputs: Inputs, compiled: bool) -> _Model | None:
        if isinstance(target, nn.parallel.DistributedDataParallel | nn.DataParallel):
            target = target.module
        owner = getattr(target, "__self__", target)
        key = (id(owner), id(getattr(target, "__func__", None)), compiled)
        training = getattr(target, "training", False)
        if key not in self._models:
            # The ranks of a job hold the same model.
            if self._counts[compiled] >= MOST_MODELS or own_rank():
                return None
            self._counts[compiled] += 1
            self._models[key] = self._save_model(target, inputs, compiled)
            self._every.append(self._models[key])
            weakref.finalize(owner, self._models.pop, key, None)
            self._tell(Event(captured=self._models[key].record))
        model = self._models[key]
        model.calls_made += 1
        if not model.is_full and training == model.training:
            self._sample(model, inputs if isinstance(target, nn.Module) else free_inputs(inputs))
        if time.monotonic() > self._told_at + _TELL_EVERY_S:
            self.tell_counts()
        return model

    def _save_model(self, target: Any, inputs: Inputs, compiled: bool) -> _Model:
        name = re.sub(r"\W", "", getattr(target, "__name__", type(target).__name__)) or "model"
        folder = self._claim(name)
        record = Captured(folder.name, str(folder), compiled)
        training = getattr(target, "training", False)
        try:
            module, inputs = as_module(target, inputs)
            own_text = captured.save_model(module, folder)
        except Exception as error:
            shutil.rmtree(folder)
            return _Model(replace(record, failure=describe(error)), training)
        weights = [*module.parameters(), *module.buffers()]
        device = next((t.device.type for t in weights + inputs.tensors() if not t.is_cpu), "cpu")
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        record = replace(
            record,
            weight_bytes=sum(t.nbytes for t in weights if not nn.parameter.is_lazy(t)),
            device=device,
            train=module.training and torch.is_grad_enabled() and bool(weights),
            autocast=str(autocast).removeprefix("torch.") if autocast else None,
        )
        return _Model(record, training, own_text)

    def _sample(self, model: _Model, inputs: Inputs) -> None:
        model.calls_seen += 1
        named = leaves(inputs)
        shape = tuple(f"{n} {form(x) if isinstance(x, Tensor) else type(x)}" for n, x in named)
        size, record = sum(tensor.numel() for tensor in inputs.tensors()), model.record
        model.shapes[shape] += 1
        model.sizes[size] += 1
        is_enough = record.calls >= MOST_CALLS or model.call_bytes >= MOST_CALL_BYTES
        if is_enough or model.shapes[shape] > MOST_OF_ONE_SHAPE:
            return
        try:
            folder, stand_ins = Path(record.folder), fillers(inputs, model.own_text)
            model.call_bytes += captured.save_call(inputs, folder, record.calls, stand_ins)
            model.saved_sizes.append(size)
            has_filler = record.has_filler or bool(stand_ins)
            model.record = replace(record, calls=record.calls + 1, has_filler=has_filler)
        except Exception as error:
            if record.calls:
                return
            shutil.rmtree(record.folder)
            model.record = replace(record, failure=f"its inputs: {describe(error)}")
        self._tell(Event(captured=model.record))

    def _claim(self, name: str) -> Path:
        """Other processes of the program save here too."""
        for number in itertools.count(1):
            folder = self._folder / (name if number == 1 else f"{name}-{number}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return folder
