"""Temporary changes to a compiler's own objects."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from crosspath.base.errors import PathError


class TorchInternalsChanged(PathError):
    """A private part of torch is not where it was, so what it would show is unknown."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"crosspath cannot follow torch {torch.__version__}, where {what} has moved; "
            "upgrade crosspath"
        )


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Routes calls of `owner.name` through `wrapper(original, *args, **kwargs)`."""
    if name not in vars(owner):
        raise TorchInternalsChanged(f"{owner.__name__}.{name}")
    original = vars(owner)[name]

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def all_wrapped(*hooks: tuple[Any, str, Callable[..., Any]]) -> Iterator[None]:
    """All of them, or none if one has moved."""
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(wrapped(*hook))
        yield


@contextlib.contextmanager
def listening(logger: logging.Logger, listener: Callable[[str], None]) -> Iterator[None]:
    """Gives `listener` each message of `logger`, down to debug level."""
    level, was_enabled = logger.level, logger.getEffectiveLevel()

    def hear(record: logging.LogRecord) -> bool:
        listener(record.getMessage())
        return record.levelno >= was_enabled

    logger.addFilter(hear)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeFilter(hear)
        logger.setLevel(level)
