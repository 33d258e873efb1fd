"""A row: the workload and path that it is for, how it went, and the records of its passes."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVarTuple

from crosspath.base.notices import Notice
from crosspath.base.text import assignments
from crosspath.records.checks import Stage, Status, Trial

_MOST_SHAPES = 4
Records = TypeVarTuple("Records")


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
    """A part of a row, which one pass fills. In JSON its fields are the row's own keys."""


@dataclass(kw_only=True)
class StatusInfo:
    status: Status = "not_run"
    """How it went on the example and in consecutive steps. Trials do not change it."""
    reason: str | None = "the run ended before this row"
    """Why it is not `ok`."""
    stage: Stage | None = None
    """Where it failed."""
    traceback: str | None = None
    """The stack behind a failure."""


@dataclass(kw_only=True)
class Key:
    model: str
    """The model, as it was named."""
    path: str
    """The path, with its variant and any quantization or tuning changes."""
    device: str
    """Where it ran."""
    dtype: str
    """The precision that it ran in."""
    compiler: str = ""
    """What a path and its variants have in common, such as `inductor`."""
    params: dict[str, Any] = field(default_factory=dict)
    """The `--set` values."""
    options: dict[str, Any] = field(default_factory=dict)
    """The `--compile-option` values."""
    autocast: bool = False
    """Whether the weights stayed in float32 and the ops ran in `dtype`."""
    mode: str | None = None
    """`eval` or `train`: the mode that the module was in."""
    train: bool = False
    """Whether a call included the backward pass."""
    quantize: str | None = None
    """The scheme of a quantized row."""
    ranks: int = 1
    """Over how many ranks the model was split."""
    fingerprint: str | None = None
    """A hash of the weights and inputs."""
    submodule: str | None = None
    """The part that `--submodule` took."""
    input_shapes: list[list[int]] | None = None
    """The shapes of the example's tensors. None in a run that was stored without them."""
    new_tokens: int | None = None
    """In `generate`, the length of each text."""
    prompt_digest: str | None = None
    """In `generate`, a hash of the prompts."""

    @property
    def workload(self) -> WorkloadKey:
        return WorkloadKey.of(self)


@dataclass(kw_only=True)
class Result(StatusInfo, Key):
    """What the rows of every command have: the key, and how it went."""

    notices: list[Notice] = field(default_factory=list)
    """Remarks as data. A program should read these, and not `notes` or `warnings`."""
    missing: dict[str, str] = field(default_factory=dict)
    """For each figure that is None, why."""

    notes: list[str] = field(default_factory=list)
    """The notices that inform, in words."""
    warnings: list[str] = field(default_factory=list)
    """The notices that warn, in words."""

    def notice(self, *codes: str) -> Notice | None:
        """The first with one of these codes."""
        return next((notice for notice in self.notices if notice.code in codes), None)

    @property
    def disturbed(self) -> bool:
        """Whether other work was seen on the machine during timing."""
        return self.notice("disturbed") is not None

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

    def flat(self) -> dict[str, Any]:
        """By the keys of its JSON."""
        flat: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Record):
                flat |= vars(value)
            elif isinstance(value, list):
                flat[name] = [item.flat() if isinstance(item, Result) else item for item in value]
            else:
                flat[name] = value
        return flat

    # Each key of the JSON is an attribute too. Our own code has to name the record.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if record := record_of_key(type(self)).get(name):
                return getattr(getattr(self, record), name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def __setattr__(self, name, value):
            record = record_of_key(type(self)).get(name)
            object.__setattr__(getattr(self, record) if record else self, name, value)


def records_of(row_type: type) -> dict[str, type[Record]]:
    types = {each.name: each.type for each in fields(row_type)}
    return {n: t for n, t in types.items() if isinstance(t, type) and issubclass(t, Record)}


@functools.cache
def record_of_key(row_type: type) -> dict[str, str]:
    return {key.name: name for name, kind in records_of(row_type).items() for key in fields(kind)}


def key_types(kind: type) -> dict[str, Any]:
    """The type of each key in the JSON of a row, or of any other dataclass."""
    types: dict[str, Any] = {}
    records = records_of(kind)
    for each in fields(kind):
        record = records.get(each.name)
        types |= key_types(record) if record else {each.name: each.type}
    return types


class PassResult(Generic[*Records]):
    """What a pass adds to a row."""

    def __init__(
        self,
        *records: *Records,
        status: StatusInfo | None = None,
        notices: Iterable[Notice] = (),
        missing: Mapping[str, str] | None = None,
    ) -> None:
        self.records, self.status = records, status
        self.notices, self.missing = list(notices), dict(missing or {})


def status_of(status: Status, reason: str | None = None, stage: Stage | None = None) -> StatusInfo:
    return StatusInfo(status=status, reason=reason, stage=stage)
