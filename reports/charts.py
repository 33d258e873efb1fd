"""Charts as positions from 0 to 1, so that they fit any width and their text keeps its size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from crosspath.base.stats import Interval
from crosspath.base.text import plural
from crosspath.commands.shapes.records import ShapesResult
from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult
from crosspath.reports import formatting, kernel_format
from crosspath.reports.formatting import significant

_MOST_TICKS = 6
_PADDING = 1.5

Tick = tuple[float, str]


@dataclass(frozen=True)
class Bar:
    label: str
    # The figure, or why there is none.
    text: str
    extent: Interval | None = None
    # Its path is not a verified one.
    is_hollow: bool = False


@dataclass(frozen=True)
class Bars:
    caption: str
    bars: Sequence[Bar]

    @property
    def longest(self) -> float:
        return max((bar.extent.high for bar in self.bars if bar.extent), default=0) or 1


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    text: str
    is_ringed: bool = False
    # The ends of its interval.
    span: tuple[float, float] | None = None


@dataclass(frozen=True)
class Series:
    # The template gives a name one colour and mark in every chart.
    name: str
    points: Sequence[Point]
    label: str = ""
    is_joined: bool = False


@dataclass(frozen=True)
class Chart:
    caption: str
    x_title: str
    y_title: str
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    series: Sequence[Series]
    roof: Sequence[Point] = ()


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


def linear_ticks(end: float, label: Callable[[float], str]) -> list[Tick]:
    power = 10 ** math.floor(math.log10(end))
    step = next(power * each for each in (0.2, 0.5, 1, 2) if end / (power * each) < _MOST_TICKS)
    return [(n * step / end, label(n * step)) for n in range(int(end / step) + 1)]


def why_missing(row: RunResult, figure: str) -> str:
    """The remarks have a failure's whole reason."""
    if row.status != "ok" and (row.stage or figure not in row.missing):
        return f"the row is {row.status.replace('_', ' ')}"
    return row.missing.get(figure, "it was not measured")


def latency(rows: Sequence[RunResult]) -> Bars:
    bars = [Bar(row.path, _latency(row), row.timing.latency_ms, not row.is_correct) for row in rows]
    return Bars("Median latency of a call, with its 95% interval. Shorter is better.", bars)


def _latency(row: RunResult) -> str:
    if (found := row.timing.latency_ms) is None:
        return f"missing: {why_missing(row, 'latency_ms')}"
    said = [f"{significant(found.median)} ms ({significant(found.low)}–{significant(found.high)})"]
    if row.speedups.speedup and formatting.is_comparable(row):
        said.append(formatting.speed_of(row))
    if row.status != "ok":
        said.append(row.status)
    elif row.findings:
        said.append(f"{row.findings[0].status} on a trial")
    return ", ".join(said)


def compile_time(rows: Sequence[RunResult]) -> Bars:
    bars = []
    for row in rows:
        text, extent = f"missing: {why_missing(row, 'compile_s')}", None
        if seconds := row.compilation.compile_s:
            text, extent = formatting.compile_time(row), Interval(seconds, seconds, seconds)
        if row.speedups.payback_calls and formatting.is_comparable(row):
            text += f", break-even after about {row.speedups.payback_calls:,} calls"
        bars.append(Bar(row.path, text, extent, row.status != "ok"))
    return Bars("Compile time. Break-even is an estimate: that over what each call saves.", bars)


def roofline(rows: Sequence[RunResult]) -> Chart | None:
    device = next((row.bottleneck.roofline for row in rows if row.bottleneck.roofline), None)
    placed = [
        (row, [(k, *at) for k in row.listing.kernels or () if (at := _rates(k))]) for row in rows
    ]
    everything = [found for _, kernels in placed for found in kernels]
    if device is None or not everything:
        return None
    ridge = device.flops_per_s / device.bytes_per_s
    across = LogScale([ridge / 2, ridge * 2, *(intensity for _, intensity, _ in everything)])
    foot = across.low * device.bytes_per_s
    up = LogScale([foot, device.flops_per_s, *(rate for *_, rate in everything)])
    roof = ((across.low, foot), (ridge, device.flops_per_s), (across.high, device.flops_per_s))
    left_out = sum(len(row.listing.kernels or ()) for row in rows) - len(everything)
    caption = "Each mark is a kernel, and the line is the device's limit. Both axes are estimates."
    if left_out:
        caption += f" Not shown, for want of FLOPs, bytes or a time: {plural(left_out, 'kernel')}."
    marks = [
        Series(row.path, [Point(across(x), up(y), _about(row, k)) for k, x, y in kernels])
        for row, kernels in placed
        if kernels
    ]
    line = [Point(across(x), up(y), "") for x, y in roof]
    ticks = (across.ticks(), up.ticks(lambda rate: kernel_format.flops(rate).replace(".0", "")))
    return Chart(caption, "FLOPs a byte", "FLOP/s", *ticks, marks, line)


def _rates(kernel: Kernel) -> tuple[float, float] | None:
    if not (kernel.flops and kernel.bytes_moved and kernel.time_ms):
        return None
    return kernel.flops / kernel.bytes_moved, 1000 * kernel.flops / kernel.time_ms


def _about(row: RunResult, kernel: Kernel) -> str:
    took = kernel_format.microseconds(kernel.time_ms)
    return f"{row.path} #{kernel.number}: {kernel_format.computes(kernel)}, {took} µs"


def sweep(rows: Sequence[ShapesResult]) -> Chart | None:
    timed = [step.latency_ms for row in rows for step in row.sweep.steps if step.latency_ms]
    if not timed:
        return None
    up = LogScale([end for interval in timed for end in (interval.low, interval.high)])
    labels = max(([step.label for step in row.sweep.steps] for row in rows), key=len)
    # Side by side within each step, so that one interval does not hide another.
    shifts = [0.3 * (index + 0.5) / len(rows) + 0.35 for index in range(len(rows))]
    lines = [
        Series(
            row.path,
            [
                Point(
                    (index + shift) / len(labels),
                    up(found.median),
                    f"{row.path}, {step.label}: {formatting.latency(found)} ms, {step.status}",
                    step.compiled,
                    (up(found.low), up(found.high)),
                )
                for index, step in enumerate(row.sweep.steps)
                if (found := step.latency_ms)
            ],
            row.path
            + ("" if row.sweep.compiles is None else f" ({plural(row.sweep.compiles, 'compile')})"),
            is_joined=True,
        )
        for row, shift in zip(rows, shifts, strict=True)
    ]
    keys, values = _split(labels)
    ticks = [((index + 0.5) / len(labels), value) for index, value in enumerate(values)]
    caption = "Steady latency of each call, with its interval. A ring marks a call that compiled."
    every = math.ceil(len(ticks) / _MOST_TICKS)
    drawn = [line for line in lines if line.points]
    return Chart(caption, keys, "ms", ticks[::every], up.ticks(), drawn)


def _split(labels: Sequence[str]) -> tuple[str, list[str]]:
    """From `batch=4 seq=16`, an axis title and a tick short enough for a narrow screen."""
    parts = [[part.partition("=") for part in label.split()] for label in labels]
    keys = {", ".join(key for key, _, _ in label) for label in parts}
    if len(keys) > 1 or not all(value for label in parts for *_, value in label):
        return "call", [str(number) for number in range(1, len(labels) + 1)]
    return keys.pop(), [", ".join(value.rstrip(",") for *_, value in label) for label in parts]


def scatter(
    caption: str, x_title: str, y_title: str, marks: Mapping[str, Sequence[Point]]
) -> Chart | None:
    """`marks` are in the axes' own units, and above 0. There is no chart of a single one."""
    every = [mark for own in marks.values() for mark in own]
    if len(every) < 2:
        return None
    across, up = LogScale([m.x for m in every]), LogScale([m.y for m in every])
    series = [
        Series(name, [replace(mark, x=across(mark.x), y=up(mark.y)) for mark in own])
        for name, own in marks.items()
    ]
    return Chart(caption, x_title, y_title, across.ticks(), up.ticks(), series)
