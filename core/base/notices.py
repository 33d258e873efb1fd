"""A notice is a code and its figures. `reports/notices.py` has the sentence for each code."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Notice:
    code: str
    """Which remark it is, such as `disturbed`."""
    figures: dict[str, Any] = field(default_factory=dict, hash=False)
    """The values that its sentence needs."""


def notice(code: str, /, **figures: Any) -> Notice:
    return Notice(code, figures)
