"""Stands beside a watched program. Runs as a script, on the standard library alone.

It has the program's process group and arguments, so it gets the signals that the program gets from
a terminal, a scheduler or `pkill -f`. It writes each one's number to stdout, as a byte.
"""

import contextlib
import os
import signal
import sys

SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
)


def main() -> None:
    os.set_blocking(1, False)
    signal.set_wakeup_fd(1)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    os.write(1, b"\0")
    # This ends only if `watch` is killed. Without `watch`, that would have hit the program.
    if program := sys.stdin.read():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(program), signal.SIGTERM)


if __name__ == "__main__":
    main()
