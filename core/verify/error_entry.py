"""Where eager's overflow or rounding error enters, from one call as it is and one wider."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from crosspath.base.errors import NotMeasured
from crosspath.base.frames import short_path
from crosspath.capture.internals.aten_cost import op_name
from crosspath.capture.internals.names import running_step, tree_leaves
from crosspath.capture.kernels.launches import OpCounter
from crosspath.capture.kernels.op_sites import OpSites
from crosspath.capture.sites import site_at
from crosspath.records.measurements import Location

_SKETCH = 256
# Values below this fill a mask, and may as well be infinite.
_MASK = -1e8
# In a tensor that holds a mask, where a half type has its fill.
_NARROW_MASK = -1e4
# The error has entered once it is this many times nearer to the output's than before.
_JUMP = 4


@dataclass(frozen=True)
class _Op:
    """Both calls have the same, except for casts and for branches on the dtype."""

    name: str
    site: tuple[str, int] | None
    module: str
    is_backward: bool
    # How many came before it that are alike in all else.
    repeat: int


@dataclass(frozen=True)
class _Summary:
    shape: torch.Size
    sketch: Tensor
    norm: float
    unusable: int
    largest: float


@dataclass(frozen=True)
class _Result:
    op: _Op
    dtype: torch.dtype
    # Relative, and infinite for an overflow.
    error: float
    worst_operand: "_Result | None"
    largest: float | None


class _Watching(OpCounter):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._sites, self._seen = OpSites(root), Counter[tuple[Any, ...]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._sites.note()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if made := _floats(result):
            key = (op_name(op), *self._sites.here(), running_step() is not None)
            self._seen[key] += 1
            self.on_result(_Op(*key, self._seen[key]), _floats((args, kwargs)), made)
        return result

    def on_result(self, op: _Op, operands: list[Tensor], made: list[Tensor]) -> None:
        raise NotImplementedError


class WideCall(_Watching):
    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self.summaries: dict[_Op, _Summary] = {}

    def on_result(self, op: _Op, operands: list[Tensor], made: list[Tensor]) -> None:
        value = made[0]
        usable = value.isfinite() & (value > _MASK)
        largest, unusable = float(value.where(usable, 0).abs().max()), int((~usable).sum())
        plain = _without_fills(value, bool(unusable))
        norm = float(plain.norm())
        self.summaries[op] = _Summary(value.shape, _sketch(plain), norm, unusable, largest)


class NarrowCall(_Watching):
    def __init__(self, root: nn.Module, wide: WideCall) -> None:
        super().__init__(root)
        self._wide = wide.summaries
        self._results = WeakKeyDictionary[UntypedStorage, _Result]()

    def on_result(self, op: _Op, operands: list[Tensor], made: list[Tensor]) -> None:
        worst, wide, value = self._worst(operands), self._wide.get(op), made[0]
        error, largest = worst.error if worst else 0.0, None
        not_finite = int((~value.isfinite()).sum())
        if wide and wide.shape == value.shape:
            error = math.inf if not_finite > wide.unusable else _error(value, wide)
            largest = wide.largest
        elif not_finite and operands and all(_is_usable(operand) for operand in operands):
            error, largest = math.inf, max(float(operand.abs().max()) for operand in operands)
        for tensor in made:
            self._results[tensor.untyped_storage()] = _Result(
                op, value.dtype, error, worst, largest
            )

    def entry(self, outputs: Iterable[Any]) -> Location:
        """Goes back from the worst output, for as long as an operand is nearly as far off."""
        found = self._worst(_floats(list(outputs)))
        if found is None or not found.error:
            raise NotMeasured("in eager, no op's result differs from that in a wider type")
        least = found.error / _JUMP
        while found.worst_operand and found.worst_operand.error >= least:
            found = found.worst_operand
        before = found.worst_operand.error if found.worst_operand else 0.0
        if found.error < _JUMP * before:
            raise NotMeasured("the error builds up over many ops, and enters at no one line")
        op, detail = found.op, _detail(found, before)
        if op.site is None:
            return Location(op.module, detail)
        file, line = op.site
        return Location(op.module, detail, short_path(file), line, site_at(file, line, "").source)

    def _worst(self, tensors: list[Tensor]) -> _Result | None:
        results = filter(None, (self._results.get(each.untyped_storage()) for each in tensors))
        return max(results, key=lambda result: result.error, default=None)


def _detail(found: _Result, before: float) -> str:
    dtype, limit = str(found.dtype).removeprefix("torch."), torch.finfo(found.dtype).max
    op = f"the backward pass's {found.op.name}" if found.op.is_backward else found.op.name
    if math.isfinite(found.error):
        return f"in eager, {op} takes the error from {before:.1e} to {found.error:.1e}, in {dtype}"
    if found.largest and found.largest > limit:
        return f"in eager, {op} reaches {found.largest:.3g}, and {dtype} ends at {limit:.5g}"
    return f"in eager, {op} gives NaN or infinity in {dtype}, and not in a wider type"


def _floats(value: Any) -> list[Tensor]:
    plain = (leaf for leaf in tree_leaves(value) if type(leaf) in (Tensor, nn.Parameter))
    dense = (leaf for leaf in plain if leaf.layout == torch.strided and leaf.numel())
    return [leaf for leaf in dense if leaf.is_floating_point() and leaf.element_size() > 1]


def _is_usable(value: Tensor) -> bool:
    return bool((value.isfinite() & (value.double() > _MASK)).all())


def _without_fills(value: Tensor, has_mask: bool) -> Tensor:
    flat = value.detach().flatten().double()
    return flat.where(flat.isfinite() & (flat > _NARROW_MASK), 0) if has_mask else flat


def _sketch(flat: Tensor) -> Tensor:
    """Sums with random signs keep a difference's norm, even where it lies in a few elements."""
    rows = nn.functional.pad(flat, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH)
    signs = 2 * torch.randint(2, (len(rows),), generator=torch.Generator().manual_seed(0)) - 1
    return (signs.to(rows) @ rows).cpu()


def _error(narrow: Tensor, wide: _Summary) -> float:
    difference = _sketch(_without_fills(narrow, bool(wide.unusable))) - wide.sketch
    return float(difference.norm()) / wide.norm if wide.norm else 0.0
