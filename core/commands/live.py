"""A module that the caller holds. That process has torch already, so this alone may import it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from crosspath.base.cases import Recipe
from crosspath.engine.settings import Settings, read_options, refuse


@contextlib.contextmanager
def sent_to_workers(
    module: Any, args: Any, kwargs: Any, calls: Any, options: Mapping[str, Any]
) -> Iterator[tuple[list[Recipe], Settings]]:
    from crosspath.models.workload.live import device_of, live_workload, shipped

    refuse(options, ("shard",), "a live module")
    workload = live_workload(module, args, kwargs, calls)
    settings = read_options({**options, "device": options.get("device") or device_of(workload)})
    with shipped(workload, settings.params) as recipe:
        yield settings.applied_to([recipe]), settings


@contextlib.contextmanager
def guest(write: Callable[[dict[str, Any]], None], plan: Mapping[str, Any]) -> Iterator[None]:
    """Watches the caller's own process."""
    from crosspath.worker.guest import Guest

    with Guest(write, **plan) as watching:
        watching.follow("torch._dynamo")
        yield
