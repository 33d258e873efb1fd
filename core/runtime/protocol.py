"""What passes between the parent and a worker."""

from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path, PosixPath
from typing import ClassVar, Generic, TypeVar

import msgspec

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import Notice
from crosspath.records.case import Case
from crosspath.records.checks import Stage, Status
from crosspath.records.row import PassResult, StatusInfo

Reply = TypeVar("Reply")


def _path(text: str) -> Path:
    return Path(text)


# With --against-python the two ends can be different Pythons, and 3.13 moved this class.
ForkingPickler.register(PosixPath, lambda path: (_path, (str(path),)))


class Request(msgspec.Struct, Generic[Reply], frozen=True):
    """Its type argument is the type of its reply."""

    # The function that answers it in the worker, as MODULE:NAME from `crosspath`.
    handler: ClassVar[str]


class Open(Request[None], frozen=True):
    """A worker's first request."""

    handler = "worker.context:preload"
    case: Case
    # Set in the worker's environment.
    variables: ClassVar[dict[str, str]] = {}
    # Modules that workers of this kind can share, by being forked from a process that has them.
    preload: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True)
class StageChanged:
    """Sent ahead, so that a crash or a hang can still be given its stage."""

    stage: Stage


@dataclass(frozen=True)
class Response:
    value: object


@dataclass(frozen=True)
class BadInput:
    """A CrosspathError in the worker: the input is bad."""

    error: CrosspathError
    traceback: str


@dataclass(eq=False)
class Failure(Exception):
    """A worker did not answer a request. It costs a row, never the run."""

    status: Status
    stage: Stage
    reason: str
    traceback: str | None = None
    notice: Notice | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Failure, (self.status, self.stage, self.reason, self.traceback, self.notice)

    def __str__(self) -> str:
        return self.reason

    def result(self) -> PassResult[()]:
        status = StatusInfo(
            status=self.status, stage=self.stage, reason=self.reason, traceback=self.traceback
        )
        return PassResult(status=status, notices=[self.notice] if self.notice else [])
