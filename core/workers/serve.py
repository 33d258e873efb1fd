"""A worker's main loop: make one job object, then call its methods on request."""

import faulthandler
import gc
import os
import pkgutil
import resource
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from crosspath.errors import CrosspathError
from crosspath.records import Stage
from crosspath.workers.messages import Answer, Entered, Failure, Refusal, Unsupported, reason_for


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stage: Stage = "build"
        self._job: Any = None

    def serve(self) -> None:
        while True:
            try:
                method, arguments = self._connection.recv()
            except (EOFError, ConnectionError):
                return
            self._connection.send(self._reply(method, arguments))

    def _enter(self, stage: Stage) -> None:
        if stage != self._stage:
            self._stage = stage
            self._connection.send(Entered(stage))

    def _start(self, job: str, *arguments: Any) -> None:
        # Importing a compiler makes a million lasting objects; scanning them finds nothing.
        gc.disable()
        self._job = pkgutil.resolve_name(job)(self._enter, *arguments)
        gc.freeze()
        gc.enable()

    def _reply(self, method: str, arguments: tuple[Any, ...]) -> object:
        try:
            handler = self._start if self._job is None else getattr(self._job, method)
            return Answer(handler(*arguments))
        except CrosspathError as error:
            return Refusal(error, traceback.format_exc())
        except Failure as failure:  # from a worker of this worker's own
            return failure
        except Unsupported as error:
            return Failure("unsupported", self._stage, str(error))
        except (Exception, SystemExit) as error:
            return Failure("failed", self._stage, reason_for(error), traceback.format_exc())


def main(descriptor: int) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not drop gigabytes here
    os.set_inheritable(descriptor, False)
    Server(Connection(descriptor)).serve()


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)
