"""Whether an outcome is right. docs/method.md gives the rule in words."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from crosspath.models.workload.training import GRADIENT
from crosspath.models.workload.tree import form
from crosspath.models.workload.workload import Outcome
from crosspath.records.checks import OutputCheck, Status

FLOORS = {"float64": 1e-9, "float32": 1e-5, "tf32": 1e-3, "float16": 2**-10, "bfloat16": 2**-7}
_HALF = ("float16", "bfloat16")
# The worst of many elements is further off than the typical one.
_MAX_FLOOR_FACTOR = 4
# Beyond this, eager's own error no longer says what a right answer looks like.
_MEANINGLESS_ERROR = 0.1
# A value at or below this is a mask's fill, and not one of the model's.
MASK_FILL = -1e4
# Below this size torch uses one thread, which does not stall while other workers compile.
_CHUNK = 2**15 - 1
# Rounding alone is not suspected beyond this many times the allowed error, or where a scale and an
# offset explain more than this share of the squared error.
_MOST_ROUNDING, _MOST_PATTERN, _FEWEST_FOR_A_PATTERN = 16, 0.8, 8
# Flipping a near-tie moves the output by no more than this many times what our nudges did.
_MOST_JUMP = 4


@dataclass
class Expected:
    """What one call should give."""

    eager: Outcome
    truth: Outcome
    # Outputs that differ between two eager runs, and those of them whose shape does.
    random: set[str] = field(default_factory=set)
    random_shapes: set[str] = field(default_factory=set)
    # The elements that change when rounding flips a decision, and for floats, the largest change.
    near_ties: dict[str, Tensor] = field(default_factory=dict)
    jumps: dict[str, float] = field(default_factory=dict)
    # Whether the model makes any such decision.
    decides: bool = False
    # The first line at which one flips.
    flips_at: str | None = None
    # For outputs that are all but zero, the size against which to take their error.
    scales: dict[str, float] = field(default_factory=dict)
    # Under autocast, the lowest precision that went into each output.
    dtypes: dict[str, str] = field(default_factory=dict)
    shared_memory: dict[str, str] = field(default_factory=dict)
    # What eager raises, if it gives no outcome.
    raises: str | None = None
    # By cause: what eager gives when that cause is put in. A path that matches has it too.
    explanations: dict[str, Outcome] = field(default_factory=dict)


@dataclass(frozen=True)
class Tolerance:
    dtype: str
    # Stands in for the dtype's floor.
    override: float | None = None

    def floor(self, output: Tensor) -> float:
        own = FLOORS.get(str(output.dtype).removeprefix("torch."), 0.0)
        return self.override or max(FLOORS[self.dtype], own)

    @property
    def multiple(self) -> float:
        return 3.0 if self.dtype in _HALF else 2.0


def judge(got: Outcome, expected: Expected, tolerance: Tolerance, call: int) -> list[OutputCheck]:
    if expected.raises:
        return [
            OutputCheck("output", call, "wrong", f"a value, where eager raises {expected.raises}")
        ]
    found = (_check(name, got, expected, tolerance, call) for name in {**expected.eager, **got})
    checks = [
        replace(check, not_finite=True)
        if check.status == "wrong"
        and _lost_numbers(got.get(check.name), expected.eager.get(check.name))
        else check
        for check in found
        if check
    ]
    if _any_wrong(checks):
        for cause, outcome in expected.explanations.items():
            if not _any_wrong(judge(got, Expected(outcome, outcome), tolerance, call)):
                return [
                    replace(c, reason=f"{c.reason}; {cause}", like_rounding=False)
                    if c.status == "wrong"
                    else c
                    for c in checks
                ]
    return checks


def judge_memory(
    shared: dict[str, str], expected: Expected, call: int, overwritten: Collection[str] = ()
) -> list[OutputCheck]:
    """An output may not lie in what a call changes, or the next call would overwrite it."""
    harmless = harmless_aliases(shared, expected)
    return [
        OutputCheck(name, call, "wrong", f"it shares memory with {owner}, and eager's does not")
        for name, owner in shared.items()
        if name not in expected.shared_memory and not expected.raises
        if name not in harmless or owner in overwritten
    ]


def harmless_aliases(shared: dict[str, str], expected: Expected) -> dict[str, str]:
    """Outputs that, unlike eager's, lie in a tensor which no call or optimiser changes."""
    return {
        name: owner
        for name, owner in shared.items()
        if name not in expected.shared_memory
        if owner not in expected.eager and GRADIENT + owner not in expected.eager
    }


def only_like_rounding(checks: list[OutputCheck]) -> bool:
    return _any_wrong(checks) and all(c.like_rounding for c in checks if c.status == "wrong")


def overflows(expected: Expected) -> list[str]:
    """The outputs in which eager has NaN or infinity, and the reference a number."""
    pairs = ((name, value, expected.truth.get(name)) for name, value in expected.eager.items())
    return [
        name
        for name, eager, truth in pairs
        if isinstance(eager, Tensor) and isinstance(truth, Tensor) and name not in expected.random
        if eager.is_floating_point() and eager.element_size() > 1 and eager.shape == truth.shape
        if not eager.sum().isfinite() and _overflowed(eager, truth).any()
    ]


def _lost_numbers(got: object, eager: object) -> bool:
    if not (isinstance(got, Tensor) and isinstance(eager, Tensor) and form(got) == form(eager)):
        return False
    is_float = got.is_floating_point() and got.element_size() > 1
    return is_float and bool(_overflowed(got, eager).any())


def _any_wrong(checks: list[OutputCheck]) -> bool:
    return any(check.status == "wrong" for check in checks)


def _check(
    name: str, got: Outcome, expected: Expected, tolerance: Tolerance, call: int
) -> OutputCheck | None:
    status, reason = _compare_form(name, got, expected)
    if status != "ok":
        return OutputCheck(name, call, status, reason)
    value, eager, truth = got[name], expected.eager[name], expected.truth.get(name)
    if not (isinstance(value, Tensor) and isinstance(eager, Tensor)):
        return None
    if not isinstance(truth, Tensor) or truth.shape != eager.shape:
        truth = eager
    values = (value, eager, truth)
    ties = expected.near_ties.get(name)
    scale = expected.scales.get(name)
    if not (value.is_floating_point() or value.is_complex()):
        return OutputCheck(name, call, *_compare_exactly(*values, ties))
    around, tolerance = (
        tolerance,
        replace(tolerance, dtype=expected.dtypes.get(name, tolerance.dtype)),
    )
    check = _compare_floats(name, call, values, tolerance, scale)
    if check.status == "wrong" and ties is not None and not _is_spread_out(check, tolerance):
        flipped = ties & ((value - truth).abs() <= _MOST_JUMP * expected.jumps.get(name, 0))
        rest = (value.where(~flipped, eager), eager, truth)
        if _compare_floats(name, call, rest, tolerance, scale).status == "ok":
            reason = (
                "it differs only where a near-tie inside the model can flip, or equal keys swap"
            ) + (f", as at {expected.flips_at}" if expected.flips_at else "")
            return replace(check, status="unverified", reason=reason, like_rounding=False)
    if check.status == "wrong" and FLOORS[tolerance.dtype] < FLOORS[around.dtype]:
        # That the path is right without autocast would explain nothing.
        reason = f"{check.reason}; eager computes it in {tolerance.dtype} alone"
        return replace(check, reason=reason, like_rounding=False)
    return check


def _is_spread_out(check: OutputCheck, tolerance: Tolerance) -> bool:
    """A flip stands out somewhere. An even error in half precision is for float32 to explain."""
    if not (check.like_rounding and tolerance.dtype in _HALF and check.rms_error):
        return False
    worst, allowed = check.max_error or 0, check.max_allowed or 0
    return worst * (check.rms_allowed or 0) <= check.rms_error * allowed


def overall(checks: list[OutputCheck], name_call: bool = True) -> tuple[Status, str | None]:
    for status in ("wrong", "unverified"):
        if found := [check for check in checks if check.status == status]:
            first = found[0]
            when = f" on call {first.call}" if name_call and first.call > 1 else ""
            others = len({check.name for check in found}) - 1
            more = f" (and {others} more)" if others else ""
            return first.status, f"{first.name}{when}: {first.reason}{more}"
    if not checks:
        return "unverified", "the model returns nothing that can be compared"
    return "ok", None


def worst_error(checks: list[OutputCheck]) -> float | None:
    errors = [check.rms_error for check in checks if check.rms_error is not None]
    exact = all(check.status == "ok" for check in checks)
    if not _any_wrong(checks) and any(c.status != "ok" and c.rms_error is None for c in checks):
        return None  # the error of the rest would pass for that of the whole
    return max(errors) if errors else 0.0 if exact else None


def _compare_form(name: str, got: Outcome, expected: Expected) -> tuple[Status, str | None]:
    if name not in got:
        return "wrong", "missing"
    if name not in expected.eager:
        return "wrong", "eager has no such output"
    value, eager = got[name], expected.eager[name]
    if name in expected.random:
        return _compare_random(value, eager, name in expected.random_shapes)
    if form(value) == form(eager):
        return "ok", None
    truth = expected.truth.get(name)
    if (
        isinstance(eager, Tensor)
        and isinstance(truth, Tensor)
        and form(value) == form(truth.to(eager.dtype))
    ):
        return "unverified", "a near-tie changed its shape, which matches the reference's"
    return "wrong", f"{form(value)} where eager gives {form(eager)}"


def _compare_random(value: object, eager: object, any_shape: bool) -> tuple[Status, str | None]:
    """Its values cannot be checked, and the rest can."""
    if isinstance(eager, Tensor):
        same_kind = isinstance(value, Tensor) and (value.dtype, value.ndim) == (
            eager.dtype,
            eager.ndim,
        )
        if not (same_kind if any_shape else form(value) == form(eager)):
            return "wrong", f"{form(value)} where eager gives {form(eager)}"
        assert isinstance(value, Tensor)
        if eager.isfinite().all() and (count := int((~value.isfinite()).sum())):
            return (
                "wrong",
                f"NaN or infinity at {count} of {value.numel()} values, and eager has none",
            )
    return "unverified", "eager disagrees with itself from run to run"


def _compare_exactly(
    got: Tensor, eager: Tensor, truth: Tensor, near_ties: Tensor | None
) -> tuple[Status, str | None]:
    differs = (got != eager) & (got != truth)
    if not differs.any():
        return "ok", None
    count = f"{int(differs.sum())} of {got.numel()} values"
    fragile = eager != truth if near_ties is None else near_ties | (eager != truth)
    if (differs & ~fragile).any():
        return "wrong", f"{count} differ"
    return "unverified", f"{count} differ, each at a near-tie that rounding can flip"


@dataclass
class _Size:
    """The RMS and the maximum of many numbers, seen a chunk at a time."""

    squares: float = 0.0
    largest: float = 0.0

    def add(self, values: Tensor) -> None:
        self.squares += float(values.square().sum())
        self.largest = max(self.largest, float(values.abs().max()))

    def relative_to(self, scale: "_Size", count: int) -> tuple[float, float]:
        # Against a reference of zeros, the error is absolute.
        rms = math.sqrt(self.squares / (scale.squares or max(count, 1)))
        return rms, self.largest / (scale.largest or 1.0)


@dataclass
class _Errors:
    count: int = 0
    scale: _Size = field(default_factory=_Size)
    path: _Size = field(default_factory=_Size)
    eager: _Size = field(default_factory=_Size)
    path_to_eager: _Size = field(default_factory=_Size)
    # Sums of the error, and of the error times the reference.
    offset: float = 0.0
    along: float = 0.0

    def add(self, got: Tensor, eager: Tensor, truth: Tensor) -> None:
        if got.numel():
            self.count += got.numel()
            self.scale.add(truth)
            self.path.add(error := got - truth)
            self.offset += float(error.sum())
            self.along += float(error @ truth)
            self.eager.add(eager - truth)
            self.path_to_eager.add(got - eager)

    def check(self, name: str, call: int, floor: float, tolerance: Tolerance) -> OutputCheck:
        multiple = tolerance.multiple
        rms, worst = self.path.relative_to(self.scale, self.count)
        eager_rms, eager_worst = self.eager.relative_to(self.scale, self.count)
        rms_allowed = multiple * eager_rms + floor
        max_allowed = multiple * eager_worst + _MAX_FLOOR_FACTOR * floor
        status: Status = "ok"
        reason = None
        if eager_rms > _MEANINGLESS_ERROR:
            if min(rms, self.path_to_eager.relative_to(self.scale, self.count)[0]) > floor:
                status = "unverified"
                reason = f"eager itself is {eager_rms:.0%} off the reference, too far to judge by"
        elif not rms <= rms_allowed:
            status, reason = "wrong", f"RMS error {rms:.1e}, where {rms_allowed:.1e} is allowed"
        elif not worst <= max_allowed:
            status = "wrong"
            reason = f"maximum error {worst:.1e}, where {max_allowed:.1e} is allowed"
        if tolerance.dtype == "float32":
            # A long sum drifts one way, and a variance that cancels scales a whole row.
            like_rounding = max(rms, worst) <= _MEANINGLESS_ERROR
        else:
            is_small = rms <= _MOST_ROUNDING * rms_allowed and worst <= _MOST_ROUNDING * max_allowed
            like_rounding = is_small and not self._has_pattern()
        errors = (rms, rms_allowed, worst, max_allowed)
        return OutputCheck(name, call, status, reason, *errors, status == "wrong" and like_rounding)

    def _has_pattern(self) -> bool:
        if self.count <= _FEWEST_FOR_A_PATTERN:
            return False
        explained = max(self.offset**2 / self.count, self.along**2 / (self.scale.squares or 1))
        return explained > _MOST_PATTERN * self.path.squares


def _compare_floats(
    name: str,
    call: int,
    values: tuple[Tensor, Tensor, Tensor],
    tolerance: Tolerance,
    scale: float | None,
) -> OutputCheck:
    # A mask's fill value would swamp the scale of the real values, so the two are judged apart.
    lowest = min((float(c.nan_to_num(0, 0, 0).min()) for c in _chunks(values[1])), default=0.0)
    ordinary, fills, misplaced, overflowed = _Errors(), _Errors(), 0, 0
    for got, eager, truth in zip(*map(_chunks, values), strict=True):
        if not (got + eager + truth).sum().isfinite():
            misplaced += int((~_same_class(got, eager) & ~_same_class(got, truth)).sum())
            overflowed += int(_overflowed(got, truth).sum())
            truth = truth.where(truth.isfinite(), eager)
            eager = eager.where(eager.isfinite(), truth)
            finite = got.isfinite() & truth.isfinite()
            got, eager, truth = got[finite], eager[finite], truth[finite]
        if lowest <= MASK_FILL:
            filled = eager <= min(MASK_FILL, lowest / 2)
            # The lowest number of a dtype, a common fill, is another number in the reference.
            truth = truth.where(~filled | (truth > 2 * eager), eager)
            fills.add(got[filled] / lowest, eager[filled] / lowest, truth[filled] / lowest)
            got, eager, truth = got[~filled], eager[~filled], truth[~filled]
        ordinary.add(got, eager, truth)
    if misplaced:
        reason = f"NaN or infinity differs from eager and the reference at {misplaced} of "
        return OutputCheck(name, call, "wrong", f"{reason}{values[0].numel()} values")
    if overflowed:
        count = f"{overflowed} of {values[0].numel()} values"
        return OutputCheck(
            name, call, "wrong", f"NaN or infinity at {count}, where the reference is finite"
        )
    if scale:
        ordinary.scale = _Size(ordinary.count * scale**2, scale)
    limits = tolerance.floor(values[0]), tolerance
    of_fills = fills.check(name, call, *limits)
    return of_fills if of_fills.status == "wrong" else ordinary.check(name, call, *limits)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return (chunk.double() for chunk in real.reshape(-1).split(_CHUNK) if chunk.numel())


def _same_class(a: Tensor, b: Tensor) -> Tensor:
    return (a.isfinite() & b.isfinite()) | (a.isnan() & b.isnan()) | (a == b)


def _overflowed(value: Tensor, truth: Tensor) -> Tensor:
    """Two mask fills may add up to -inf, which masks as well."""
    return ~value.isfinite() & truth.isfinite() & ~(value.isneginf() & (truth <= MASK_FILL))
