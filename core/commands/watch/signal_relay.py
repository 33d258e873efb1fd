"""Gives a watched program the signals that it would have got without `watch`, and no others."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from crosspath.commands.watch import witness

# A sender may signal the first process and then all, as `timeout` and systemd do.
_SAME_SENDING_S = 0.25


class SignalRelay(contextlib.ExitStack):
    """The program shares our process group, so only a signal for us alone is passed on."""

    def __init__(self, command: Sequence[str]) -> None:
        super().__init__()
        self._command = command
        # When each signal came to us, and when to the witness.
        self._caught: dict[int, float] = {}
        self._witnessed: dict[int, float] = {}
        self.was_signalled = False

    def __enter__(self) -> Self:
        script = Path(witness.__file__)
        # No path of ours is in its arguments, or `pkill -f crosspath` would match it too.
        self._witness = subprocess.Popen(
            [Path(sys.executable).resolve(), "-I", "-S", script.name, *self._command],
            cwd=script.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self.enter_context(self._witness)
        assert self._witness.stdout
        self._reports = self._witness.stdout
        self._reports.read(1)
        os.set_blocking(self._reports.fileno(), False)
        if threading.current_thread() is threading.main_thread():
            for number in witness.SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which it inherits
                    self.callback(signal.signal, number, signal.signal(number, self._catch))
        return self

    def follow(self, program: "subprocess.Popen[bytes]") -> None:
        self._program = program
        assert self._witness.stdin
        with contextlib.suppress(BrokenPipeError):
            self._witness.stdin.write(b"%d" % program.pid)
        self.callback(self._dismiss_witness)

    def pass_on(self) -> None:
        now, pid = time.monotonic(), self._program.pid
        self._witnessed |= dict.fromkeys(self._reports.read(256) or b"", now)
        for number, when in list(self._caught.items()):
            if now - when < _SAME_SENDING_S:
                continue
            del self._caught[number]
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if self._witnessed.get(number, -math.inf) < when - _SAME_SENDING_S:
                    os.kill(pid, number)
                elif os.getpgid(pid) == pid and os.getpgrp() == os.getpid():
                    # It made a group of its own. In our place, it would have led this one.
                    os.killpg(pid, number)

    def _catch(self, number: int, _: Any) -> None:
        self.was_signalled = True
        self._caught.setdefault(number, time.monotonic())

    def _dismiss_witness(self) -> None:
        if self._program.poll() is not None:
            self._witness.kill()
