"""Charts as positions from 0 to 1, so that they fit any width and their text keeps its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from crosspath.base.kernel_records import Kernel
from crosspath.base.records import Interval, RunResult, ShapesResult
from crosspath.base.text import plural
from crosspath.reports import figures
from crosspath.reports import kernel_words as words
from crosspath.reports.figures import significant
from crosspath.reports.plots import LogScale, Plot, Tick

_MOST_TICKS = 6


@dataclass(frozen=True)
class Bar:
    label: str
    series: int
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
    label: str
    number: int
    points: Sequence[Point]
    is_joined: bool = False


@dataclass(frozen=True)
class Chart:
    caption: str
    x_title: str
    y_title: str
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    series: Sequence[Series]
    roof: Sequence[Point] = field(default_factory=list)


def why_missing(row: RunResult | ShapesResult, figure: str) -> str:
    if row.status != "ok" and (row.stage or figure not in row.missing):
        return figures.problem(row)
    return row.missing.get(figure, "it was not measured")


def latency(rows: Sequence[RunResult], series: Sequence[str]) -> Bars:
    bars = []
    for row in rows:
        text = f"missing: {why_missing(row, 'latency_ms')}"
        if found := row.latency_ms:
            ends = f"{significant(found.low)}–{significant(found.high)}"
            said = [f"{significant(found.median)} ms ({ends})"]
            said += [figures.speed_of(row)] if row.speedup and figures.is_comparable(row) else []
            said += (
                [f"{row.findings[0].status} on a trial"]
                if row.status == "ok" and row.findings
                else []
            )
            text = ", ".join(said + ([] if row.status == "ok" else [row.status]))
        bars.append(
            Bar(
                row.path,
                series.index(row.path),
                text,
                found,
                not row.is_correct,
            )
        )
    return Bars("Median latency of a call, with its 95% interval. Shorter is better.", bars)


def compile_time(rows: Sequence[RunResult], series: Sequence[str]) -> Bars:
    bars = []
    for row in (row for row in rows if row.compiler != "eager" and row.compile_s != 0):
        text, extent = f"missing: {why_missing(row, 'compile_s')}", None
        if seconds := row.compile_s:
            extent = Interval(seconds, seconds, seconds)
            star = "*" * bool(row.compile_overlapped)
            text = f"{figures.seconds(seconds)}{star}, {_break_even(row)}"
        bars.append(Bar(row.path, series.index(row.path), text, extent, row.status != "ok"))
    caption = "Compile time. Break-even is an estimate: that over what each call saves."
    overlapped = figures.any_compile_overlapped(rows)
    return Bars(f"{caption} {figures.OVERLAPPED}" if overlapped else caption, bars)


def _break_even(row: RunResult) -> str:
    if row.latency_ms and not figures.is_comparable(row):
        return "break-even missing: the timing was disturbed"
    if row.payback_calls:
        return f"break-even after about {row.payback_calls:,} calls"
    if row.versus_eager:
        return "no break-even: not faster than eager"
    return f"break-even missing: {why_missing(row, 'versus_eager')}"


def roofline(rows: Sequence[RunResult], series: Sequence[str]) -> Chart | None:
    device = next((row.roofline for row in rows if row.roofline), None)
    placed = [(row, [(k, *at) for k in row.kernels or () if (at := _rates(k))]) for row in rows]
    everything = [found for _, kernels in placed for found in kernels]
    if device is None or not everything:
        return None
    ridge = device.flops_per_s / device.bytes_per_s
    across = LogScale([ridge / 2, ridge * 2, *(intensity for _, intensity, _ in everything)])
    foot = across.low * device.bytes_per_s
    up = LogScale([foot, device.flops_per_s, *(rate for *_, rate in everything)])
    roof = ((across.low, foot), (ridge, device.flops_per_s), (across.high, device.flops_per_s))
    left_out = sum(len(row.kernels or ()) for row in rows) - len(everything)
    caption = "Each mark is a kernel, and the line is the device's limit. Both axes are estimates."
    if left_out:
        caption += f" Not shown, for want of FLOPs, bytes or a time: {plural(left_out, 'kernel')}."
    marks = [
        Series(
            row.path,
            series.index(row.path),
            [Point(across(x), up(y), _about(row, kernel)) for kernel, x, y in kernels],
        )
        for row, kernels in placed
        if kernels
    ]
    line = [Point(across(x), up(y), "") for x, y in roof]
    ticks = (across.ticks(), up.ticks(lambda rate: words.flops(rate).replace(".0", "")))
    return Chart(caption, "FLOPs a byte", "FLOP/s", *ticks, marks, line)


def _rates(kernel: Kernel) -> tuple[float, float] | None:
    if not (kernel.flops and kernel.bytes_moved and kernel.time_ms):
        return None
    return kernel.flops / kernel.bytes_moved, 1000 * kernel.flops / kernel.time_ms


def _about(row: RunResult, kernel: Kernel) -> str:
    share = f", {kernel.share_of_limit:.0%} of its limit" if kernel.share_of_limit else ""
    took = words.microseconds(kernel.time_ms)
    return f"{row.path} #{kernel.number}: {words.ops(kernel.ops)}, {took} µs{share}"


def sweep(rows: Sequence[ShapesResult], series: Sequence[str]) -> Chart | None:
    timed = [step.latency_ms for row in rows for step in row.steps if step.latency_ms]
    if not timed:
        return None
    up = LogScale([end for interval in timed for end in (interval.low, interval.high)])
    labels = max(([step.label for step in row.steps] for row in rows), key=len)
    # Side by side within each step, so that one interval does not hide another.
    shifts = [0.3 * (index + 0.5) / len(rows) + 0.35 for index in range(len(rows))]
    lines = [
        Series(
            row.path + ("" if row.compiles is None else f" ({plural(row.compiles, 'compile')})"),
            series.index(row.path),
            [
                Point(
                    (index + shift) / len(labels),
                    up(found.median),
                    f"{row.path}, {step.label}: {figures.latency(found)} ms, {step.status}",
                    step.compiled,
                    (up(found.low), up(found.high)),
                )
                for index, step in enumerate(row.steps)
                if (found := step.latency_ms)
            ],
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


def scatter(plot: Plot) -> Chart:
    across, up = plot.scales()
    series = [
        Series(
            name,
            number,
            [Point(across(m.x), up(m.y), m.label, m.is_ringed) for m in marks],
            plot.is_joined,
        )
        for number, (name, marks) in enumerate(plot.by_series().items())
    ]
    return Chart(plot.caption, plot.x_title, plot.y_title, across.ticks(), up.ticks(), series)
