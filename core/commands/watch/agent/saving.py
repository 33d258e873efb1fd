"""`watch --capture`: saves a program's models as they are first called, and some of their calls."""

import itertools
import os
import re
import shutil
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import describe
from crosspath.base.frames import library_of
from crosspath.commands.watch.agent.rank import own_rank
from crosspath.commands.watch.records import Captured, Event
from crosspath.models.workload import captured
from crosspath.models.workload.captured import fillers
from crosspath.models.workload.function import as_module, free_inputs
from crosspath.models.workload.tree import form, leaves
from crosspath.models.workload.workload import Inputs

MOST_MODELS, MOST_CALLS, MOST_OF_ONE_SHAPE = 16, 8, 2
# Past these, a model's calls are no longer looked at.
MOST_CALLS_SEEN, MOST_CALL_BYTES = 1000, 256 * 10**6


@dataclass
class _Model:
    record: Captured
    training: bool
    # The strings that it holds itself, which a call may have to match.
    own_text: set[str] = field(default_factory=set)
    pid: int = field(default_factory=os.getpid)
    calls_seen: int = 0
    call_bytes: int = 0
    shapes: list[list[str]] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return (
            self.record.failure is not None
            or self.pid != os.getpid()  # after a fork, its files are the parent's to write
            or self.record.calls >= MOST_CALLS
            or self.calls_seen >= MOST_CALLS_SEEN
            or self.call_bytes >= MOST_CALL_BYTES
        )


class Capturer:
    def __init__(self, folder: Path, tell: Callable[[Event], None]) -> None:
        self._folder, self._tell = folder, tell
        self._models: dict[tuple[int, int, bool], _Model] = {}
        self._counts = {True: 0, False: 0}

    def on_eager_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # A transform in a DataLoader's worker is no part of the model.
        if torch.utils.data.get_worker_info() is None:
            self._on_call(module, Inputs(tuple(args), dict(kwargs)), compiled=False)

    def on_compiled_call(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether it is the program's. Ops such as `torch.cond` compile functions of torch's."""
        code = None if isinstance(function, nn.Module) else getattr(function, "__code__", None)
        if code and library_of(code.co_filename) == "torch":
            return False
        self._on_call(function, Inputs(tuple(args), dict(kwargs)), compiled=True)
        return True

    def _on_call(self, target: Any, inputs: Inputs, compiled: bool) -> None:
        if isinstance(target, nn.parallel.DistributedDataParallel | nn.DataParallel):
            target = target.module
        owner = getattr(target, "__self__", target)
        key = (id(owner), id(getattr(target, "__func__", None)), compiled)
        training = getattr(target, "training", False)
        if key not in self._models:
            # The ranks of a job hold the same model.
            if self._counts[compiled] >= MOST_MODELS or own_rank():
                return
            self._counts[compiled] += 1
            self._models[key] = self._save_model(target, inputs, compiled)
            weakref.finalize(owner, self._models.pop, key, None)
            self._tell(Event(captured=self._models[key].record))
        model = self._models[key]
        if not model.is_full and training == model.training:
            self._sample(model, inputs if isinstance(target, nn.Module) else free_inputs(inputs))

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
        shape = [f"{n} {form(x) if isinstance(x, Tensor) else type(x)}" for n, x in leaves(inputs)]
        if model.shapes.count(shape) >= MOST_OF_ONE_SHAPE:
            return
        model.shapes.append(shape)
        record = model.record
        try:
            folder, stand_ins = Path(record.folder), fillers(inputs, model.own_text)
            model.call_bytes += captured.save_call(inputs, folder, record.calls, stand_ins)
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
