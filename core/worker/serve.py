"""A worker's main loop: open one case, then answer requests about it."""

import faulthandler
import gc
import os
import resource
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from crosspath.base.errors import CrosspathError, Unsupported, UnsupportedDtype, reason_for
from crosspath.base.notices import Notice
from crosspath.base.secrets import learn_environment, redact
from crosspath.records.checks import Stage
from crosspath.runtime.fork_server import serve_forks
from crosspath.runtime.protocol import BadInput, Failure, Open, Request, Response, StageChanged
from crosspath.worker.rank_group import RankGroup


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stage: Stage = "build"
        self._opened: Any = None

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
            handler = handler_of(request)
            self._opened = importing(lambda: handler(self._enter, request))
            return None
        if isinstance(self._opened, RankGroup):
            return self._opened.forward(request)
        return handler_of(request)(self._opened, request)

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


def handler_of(request: Request[Any]) -> Callable[[Any, Any], Any]:
    name = f"crosspath.{request.handler}"
    is_loaded = name.partition(":")[0] in sys.modules
    return resolve_name(name) if is_loaded else importing(lambda: resolve_name(name))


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
