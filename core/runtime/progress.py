"""What is going on, on stderr: live on a terminal, and a line an event elsewhere."""

import sys
import threading
import time
from typing import Self

from rich import progress as rich_progress
from rich.console import Console

from crosspath.base.text import printable


class Progress:
    def __init__(self, enabled: bool, started: float) -> None:
        self._enabled, self._started = enabled, started
        self._lock = threading.Lock()
        self._tasks: dict[str, rich_progress.TaskID] = {}
        self._live: rich_progress.Progress | None = None
        if enabled and sys.stderr.isatty() and (console := Console(stderr=True)).is_interactive:
            self._live = rich_progress.Progress(
                rich_progress.SpinnerColumn(finished_text="·"),
                rich_progress.TextColumn("{task.description}", markup=False),
                rich_progress.TextColumn("{task.fields[activity]}", markup=False, style="dim"),
                rich_progress.TimeElapsedColumn(),
                console=console,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,  # drawing takes CPU time from the workers
            )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._enabled = False
        if self._live:
            self._live.stop()

    def show(self, subject: str, activity: str, done: bool = False) -> None:
        subject, activity = printable(subject), printable(activity)
        with self._lock:
            if self._live:
                if subject not in self._tasks:
                    self._tasks[subject] = self._live.add_task(subject, total=1, activity="")
                self._live.update(self._tasks[subject], activity=activity, completed=int(done))
            else:
                self.say(f"{subject}: {activity}")

    def say(self, line: str) -> None:
        """A line that stays, on a terminal too."""
        if self._enabled:
            elapsed = time.monotonic() - self._started
            print(f"[{elapsed:5.1f}s] {printable(line)}", file=sys.stderr, flush=True)

    def clear(self) -> None:
        with self._lock:
            while self._live and self._tasks:
                self._live.remove_task(self._tasks.popitem()[1])
