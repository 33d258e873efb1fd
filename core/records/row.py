"""A row: the workload and path that it is for, how it went, and the records of its passes."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

from crosspath.base.notices import Notice
from crosspath.base.text import assignments
from crosspath.records.checks import Stage, Status, Trial

_MOST_SHAPES = 4


@dataclass(frozen=True)
class WorkloadKey:
    """What a model was asked to do. Its code, weights and compiler may change under one key."""

    model: str
    params: str
    dtype: str
    autocast: bool
    train: bool
    ranks: int
    quantize: str | None
    submodule: str | None
    # These are None where they do not apply, or a stored run lacks them.
    input_shapes: tuple[tuple[int, ...], ...] | None
    new_tokens: int | None
    prompt_digest: str | None

    @classmethod
    def of(cls, row: Any) -> Self:
        given = {field.name: getattr(row, field.name) for field in fields(cls)}
        given["params"] = assignments(dict(sorted(row.params.items())))
        if row.input_shapes is not None:
            given["input_shapes"] = tuple(map(tuple, row.input_shapes))
        return cls(**given)

    @property
    def precision(self) -> str:
        return f"autocast to {self.dtype}" if self.autocast else self.dtype

    def traits(self) -> dict[str, str]:
        """All that is known but the model's name, each under the name that a user knows it by."""
        traits = {
            "--set": self.params or "none",
            "precision": self.precision,
            "--train": "on" if self.train else "off",
            "--ranks": self.ranks,
            "--quantize": self.quantize or "none",
            "--submodule": self.submodule or "none",
            "--new-tokens": self.new_tokens,
            "prompt": self.prompt_digest,
            "input shapes": self._shapes(),
        }
        return {name: str(value) for name, value in traits.items() if value}

    def _shapes(self) -> str | None:
        if self.input_shapes is None:
            return None
        named = " ".join(str(list(shape)) for shape in self.input_shapes[:_MOST_SHAPES])
        if rest := self.input_shapes[_MOST_SHAPES:]:
            named += f" and {len(rest)} more with {sum(map(math.prod, rest))} elements"
        return named or "none"


@dataclass(kw_only=True)
class Record:
    """What one pass found."""

    notices: list[Notice] = field(default_factory=list)
    # For each figure that is None, why.
    missing: dict[str, str] = field(default_factory=dict)

    def notice(self, *codes: str) -> Notice | None:
        """The first with one of these codes."""
        return next((notice for notice in self.notices if notice.code in codes), None)

    @property
    def disturbed(self) -> bool:
        """Whether other work was seen on the machine during timing."""
        return self.notice("disturbed") is not None


@dataclass(kw_only=True)
class StatusInfo(Record):
    status: Status = "not_run"
    reason: str | None = "the run ended before this row"
    stage: Stage | None = None
    traceback: str | None = None

    @property
    def findings(self) -> list[Trial]:
        """The trials that count against the path."""
        return [trial for trial in getattr(self, "trials", ()) if trial.is_finding]

    @property
    def passes_trials(self) -> bool:
        return not (self.findings or self.notice("trials-failed"))

    @property
    def is_correct(self) -> bool:
        """The one answer to "is it right?", for every gate, recommendation, export and diff."""
        return self.status == "ok" and self.passes_trials


@dataclass(kw_only=True)
class Key:
    model: str
    path: str
    device: str
    dtype: str
    # What a path and its variants have in common, such as "inductor".
    compiler: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    autocast: bool = False
    mode: str | None = None
    # Whether a call included the backward pass.
    train: bool = False
    quantize: str | None = None
    ranks: int = 1
    fingerprint: str | None = None
    submodule: str | None = None
    # Of the example's tensors. None in a run that was stored without them.
    input_shapes: list[list[int]] | None = None
    # For `generate`: the length of each text, and a hash of the prompts.
    new_tokens: int | None = None
    prompt_digest: str | None = None

    @property
    def workload(self) -> WorkloadKey:
        return WorkloadKey.of(self)


@dataclass(kw_only=True)
class Result(StatusInfo, Key):
    """What the rows of every command have: the key, and how it went."""

    # The notices, in words.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
