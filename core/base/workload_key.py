"""The one identity of a workload, by which rows are grouped, paired and judged alike."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from crosspath.base.text import assignments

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
