"""Finds the module in one fresh worker, and then its line in another."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from crosspath.errors import CrosspathError
from crosspath.records import RunResult
from crosspath.workers.messages import Failure

JOB = "crosspath.locate.locator:Locator"


def locate(row: RunResult, ask: Callable[..., Any]) -> None:
    """`ask(method, *arguments)` has a new Locator answer, in plain values."""
    try:
        row.location, can_narrow = ask("watch_modules")
    except (Failure, CrosspathError) as error:
        row.missing["location"] = f"the model does not run with its modules watched: {error}"
        return
    if row.location is None:
        row.missing["location"] = (
            "watching made the fault vanish: with each module's output kept, the result is right, "
            "which points to a fusion or a rewrite across modules"
        )
        return
    if not can_narrow:
        return
    try:
        line, vanished = ask("watch_lines", row.location.module)
        remark = "watching its lines made the fault vanish" if vanished else None
    except (Failure, CrosspathError) as error:
        line, remark = None, f"its lines could not be watched: {error}"
    detail = "; ".join(filter(None, [row.location.detail, remark]))
    row.location = line or replace(row.location, detail=detail)
