"""What a worker knows between requests."""

import importlib.util
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import TypeVar

from crosspath.records.case import Case
from crosspath.records.checks import StageListener
from crosspath.runtime.protocol import Open

Made = TypeVar("Made")


@dataclass
class WorkerContext:
    """A handler's first argument is this, or else something that an earlier handler put in it."""

    case: Case
    enter: StageListener
    _held: dict[type, object] = field(default_factory=dict)

    @cached_property
    def path(self) -> ModuleType:
        info = self.case.path
        on_a_mesh = self.case.ranks > 1 and info.mesh_module
        return importlib.import_module(on_a_mesh or info.module)

    def hold(self, made: Made) -> Made:
        self._held[type(made)] = made
        return made

    def find(self, kind: type[Made]) -> Made | None:
        return next((made for made in self._held.values() if isinstance(made, kind)), None)

    def get(self, kind: type[Made]) -> Made:
        made = self.find(kind)
        assert made, f"a request needs a {kind.__name__}, and none has been made"
        return made


def preload(context: WorkerContext, request: Open) -> None:
    """Opens a worker that has nothing to do yet but import."""
    for module in request.preload:
        importlib.import_module(module)
