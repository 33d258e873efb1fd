"""A scatter plot on logarithmic axes, and how it is drawn in text."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_MOST_TICKS = 6
_PADDING = 1.5
_COLUMNS, _LINES = 64, 12

Tick = tuple[float, str]


@dataclass(frozen=True)
class Mark:
    label: str
    x: float
    y: float
    # Marks of one series share a colour, and in text a letter. By default each is its own.
    series: str = ""
    is_ringed: bool = False


@dataclass(frozen=True)
class Plot:
    """A mark whose x or y is not above 0 has no place on it."""

    caption: str
    x_title: str
    y_title: str
    marks: Sequence[Mark]
    is_joined: bool = False

    def by_series(self) -> dict[str, list[Mark]]:
        series: dict[str, list[Mark]] = {}
        for mark in (mark for mark in self.marks if mark.x > 0 and mark.y > 0):
            series.setdefault(mark.series or mark.label, []).append(mark)
        return series

    def scales(self) -> tuple["LogScale", "LogScale"]:
        marks = [mark for marks in self.by_series().values() for mark in marks]
        return LogScale([m.x for m in marks] or [1]), LogScale([m.y for m in marks] or [1])


class LogScale:
    def __init__(self, values: Sequence[float]) -> None:
        self.low, self.high = min(values) / _PADDING, max(values) * _PADDING

    def __call__(self, value: float) -> float:
        return math.log(value / self.low) / math.log(self.high / self.low)

    def ticks(self, label: Callable[[float], str] = "{:g}".format) -> list[Tick]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
            values = [step * 10.0**power for power in powers for step in steps]
            inside = [value for value in values if self.low <= value <= self.high]
            if len(inside) <= _MOST_TICKS:
                break
        every = math.ceil(len(inside) / _MOST_TICKS) or 1
        return [(self(value), label(value)) for value in inside[::every]]


def drawn(plot: Plot) -> tuple[str, str]:
    """The picture, and its legend."""
    (across, up), series = plot.scales(), plot.by_series()
    grid = [[" "] * _COLUMNS for _ in range(_LINES)]
    letters = dict(zip(series, string.ascii_letters, strict=False))
    for name, letter in letters.items():
        for mark in series[name]:
            line, column = grid[int((1 - up(mark.y)) * _LINES)], int(across(mark.x) * _COLUMNS)
            line[column] = letter if line[column] in (" ", letter) else "*"
    sides = {min(int((1 - at) * _LINES), _LINES - 1): label for at, label in up.ticks()}
    foot = ""
    for at, label in across.ticks():
        foot = f"{foot} ".ljust(int(at * _COLUMNS) + 1) + label
    lines = [f"{sides.get(index, ''):>8} |{''.join(line)}" for index, line in enumerate(grid)]
    picture = [plot.y_title, *lines, f"{'':8} +{'-' * _COLUMNS}", f"{'':9}{foot}  {plot.x_title}"]
    legend = "; ".join(f"{letter}: {name}" for name, letter in letters.items())
    return "\n".join(map(str.rstrip, picture)), f"{legend}. A * is several."
