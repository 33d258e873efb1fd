"""What a worker tells its parent besides answers."""

from collections.abc import Callable
from dataclasses import dataclass

from crosspath.errors import CrosspathError, describe
from crosspath.records import Result, Stage, Status

StageListener = Callable[[Stage], None]


@dataclass(frozen=True)
class Entered:
    """Sent ahead, so that a crash or a hang can still be given its stage."""

    stage: Stage


@dataclass(frozen=True)
class Answer:
    value: object


@dataclass(frozen=True)
class Refusal:
    """A CrosspathError in the worker: the input is bad."""

    error: CrosspathError
    traceback: str


class Failure(Exception):
    """A worker did not answer a request. It costs a row, never the run."""

    def __init__(
        self, status: Status, stage: Stage, reason: str, traceback: str | None = None
    ) -> None:
        super().__init__(status, stage, reason, traceback)
        self.status, self.stage, self.reason, self.traceback = status, stage, reason, traceback

    def __str__(self) -> str:
        return self.reason

    def mark(self, row: Result) -> None:
        row.status, row.stage = self.status, self.stage
        row.reason, row.traceback = self.reason, self.traceback


class Unsupported(Exception):
    """Raised by a path that cannot take this model, device or precision. The text says why."""


class Explained(Exception):
    """A failure whose text is already the reason to show."""


def reason_for(error: BaseException) -> str:
    return str(error) if isinstance(error, Unsupported | Explained) else describe(error)
