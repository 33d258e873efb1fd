"""Small pieces of text that every layer needs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from crosspath.base.secrets import redact

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Users' text cannot move the cursor or start a line, and shows no secret."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], redact(text))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def listing(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def some_of(names: Sequence[str], most: int = 3) -> str:
    more = [f"{len(names) - most} more"] if names[most:] else []
    return listing([*names[:most], *more])


def assignments(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
