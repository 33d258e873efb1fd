"""A module that the caller holds. That process has torch already, so this alone may import it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from crosspath.engine.options import Settings, read_options, refuse
from crosspath.records.case import ModelSpec


@contextlib.contextmanager
def sent_to_workers(
    module: Any, args: Any, kwargs: Any, calls: Any, options: Mapping[str, Any]
) -> Iterator[tuple[list[ModelSpec], Settings]]:
    from crosspath.models.workload.live import device_of, live_workload, pickled_spec

    refuse(options, ("shard",), "a live module")
    workload = live_workload(module, args, kwargs, calls)
    settings = read_options({**options, "device": options.get("device") or device_of(workload)})
    with pickled_spec(workload, settings.params) as spec:
        yield settings.applied_to([spec]), settings
