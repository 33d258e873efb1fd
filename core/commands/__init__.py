"""The table of commands. What only one command uses lies in its folder.

There `command.py` runs in the parent, `worker` in the workers, and `records.py` in both. The table
names them and imports none, so storage and reports can read it, and no process loads too much.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

# The headings of --help.
COMPARE, BREAKS, KERNELS = "Compare compilers", "Graph breaks and recompiles", "Read the kernels"
SHIP, STORED, SET_UP = "Tune and ship", "Stored runs", "Set up"


@dataclass(frozen=True)
class Command:
    task: str
    # In this package. It has a function of the command's name.
    module: str
    # Both from `crosspath`. A command that only gathers other commands' runs has neither.
    row: str = ""
    page: str = ""
    # The field of a row whose items each get a line of CSV, and the prefix of their columns.
    csv_lines: tuple[str, str] = ("", "")
    # Its page takes the value of --by.
    has_sides: bool = False

    @property
    def row_type(self) -> Any:
        return resolve_name(f"crosspath.{self.row}")

    @property
    def blocks(self) -> Any:
        return resolve_name(f"crosspath.reports.pages.{self.page}:page")


_RUN_RESULT = "records.measurements:RunResult"
_A_LINE_A_KERNEL = ("kernels", "kernel.")

COMMANDS = {
    "run": Command(COMPARE, "run.command", _RUN_RESULT, "run"),
    "shapes": Command(
        COMPARE,
        "shapes.command",
        "commands.shapes.records:ShapesResult",
        "shapes",
        ("steps", "step_"),
    ),
    "generate": Command(
        COMPARE, "generate.command", "commands.generate.records:GenerateResult", "generate"
    ),
    "reduce": Command(COMPARE, "reduce.command", "commands.reduce.records:ReduceResult", "reduce"),
    "survey": Command(COMPARE, "survey"),
    "breaks": Command(BREAKS, "breaks.command", "commands.breaks.records:BreaksResult", "breaks"),
    "watch": Command(BREAKS, "watch.command", "commands.watch.records:WatchResult", "watch"),
    "check": Command(BREAKS, "check.command", "commands.check.records:CheckResult", "check"),
    "kernels": Command(KERNELS, "kernels.command", _RUN_RESULT, "kernels", _A_LINE_A_KERNEL),
    "fusion": Command(
        KERNELS, "kernels.command", _RUN_RESULT, "fusion", _A_LINE_A_KERNEL, has_sides=True
    ),
    "portability": Command(
        KERNELS,
        "portability.command",
        "commands.portability.records:PortabilityResult",
        "portability",
        ("answers", ""),
    ),
    "tune": Command(SHIP, "tune.command", "commands.tune.records:TuneResult", "tune"),
    "export": Command(SHIP, "export.command", "commands.export.records:ExportResult", "export"),
    "diff": Command(
        STORED, "diff.command", "commands.diff.records:DiffResult", "diff", ("changes", "change_")
    ),
}


def function_of(name: str) -> Any:
    return resolve_name(f"{__name__}.{COMMANDS[name].module}:{name}")
