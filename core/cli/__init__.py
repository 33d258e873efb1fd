"""The command line. Results go to stdout; progress and errors go to stderr."""

import os
import signal
import sys
import traceback

from crosspath.base.errors import CrosspathError

BAD_INPUT = 2


def main() -> None:
    from crosspath.base.text import printable
    from crosspath.cli.app import make_app

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        make_app()(prog_name="crosspath")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if "--traceback" in sys.argv:
            print(*map(printable, traceback.format_exc().split("\n")), sep="\n", file=sys.stderr)
        if not isinstance(error, CrosspathError):
            fix = "If that is not about your files, it is a bug; --traceback shows where."
            error = CrosspathError(f"{type(error).__name__}: {error}", fix)
        print(f"error: {printable(error.cause)}", file=sys.stderr)
        if error.fix:
            print(f"       {printable(error.fix)}", file=sys.stderr)
        sys.exit(BAD_INPUT)
