"""A worker's main loop: open one case, then answer requests about it."""

import faulthandler
import functools
import gc
import os
import resource
import sys
import traceback
import typing
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from crosspath.base.errors import CrosspathError, Unsupported, UnsupportedDtype, reason_for
from crosspath.base.notices import Notice
from crosspath.base.secrets import learn_environment, redact
from crosspath.records.checks import Stage
from crosspath.runtime.fork_server import serve_forks
from crosspath.runtime.protocol import BadInput, Failure, Open, Request, Response, StageChanged
from crosspath.worker.context import WorkerContext
from crosspath.worker.rank_group import RankGroup


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stage: Stage = "build"
        self._context: WorkerContext | None = None

    def serve(self) -> None:
        while True:
            try:
                request = self._connection.recv()
            except (EOFError, ConnectionError):
                return
            self._connection.send(self._reply(request))

    def _enter(self, stage: Stage) -> None:
        if stage != self._stage:
            self._stage = stage
            self._connection.send(StageChanged(stage))

    def _handle(self, request: Request[Any]) -> object:
        if isinstance(request, Open):
            self._context = WorkerContext(request.case, self._enter)
            return importing(lambda: _answer(self._context, request))
        return _answer(self._context, request)

    def _reply(self, request: Request[Any]) -> object:
        try:
            return Response(self._handle(request))
        except CrosspathError as error:
            return BadInput(error, _traceback())
        except Failure as failure:  # from a worker of this worker's own
            return failure
        except Unsupported as error:
            lacks = Notice("dtype-unsupported") if isinstance(error, UnsupportedDtype) else None
            return Failure("unsupported", self._stage, str(error), notice=lacks)
        except (Exception, SystemExit) as error:
            return Failure("failed", self._stage, reason_for(error), _traceback())


def _answer(context: WorkerContext | None, request: Request[Any]) -> object:
    assert context, "a worker's first request opens it"
    if group := context.find(RankGroup):
        return group.forward(request)
    handler, needs = handler_of(request.handler)
    return handler(context if needs is WorkerContext else context.get(needs), request)


@functools.cache
def handler_of(name: str) -> tuple[Callable[[Any, Any], Any], type]:
    """The function, and the type of its first argument."""
    load = partial(resolve_name, f"crosspath.{name}")
    handler = load() if f"crosspath.{name.partition(':')[0]}" in sys.modules else importing(load)
    return handler, next(iter(typing.get_type_hints(handler).values()))


def importing(load: Callable[[], Any]) -> Any:
    """Importing a compiler makes a million lasting objects; scanning them finds nothing."""
    gc.disable()
    try:
        return load()
    finally:
        gc.freeze()
        gc.enable()


def _traceback() -> str:
    learn_environment()
    return redact(traceback.format_exc())


def main(descriptor: int) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not drop gigabytes here
    os.set_inheritable(descriptor, False)
    Server(Connection(descriptor)).serve()


if __name__ == "__main__":
    main(serve_forks(int(sys.argv[1])) if "--fork" in sys.argv else int(sys.argv[1]))
    os._exit(0)
