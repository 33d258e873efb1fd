"""PyTorch's own operator samples, as calls. Every use of its private testing API is in this file.

Importing that API freezes `torch.backends` flags, so it belongs in a process of its own.
"""

import copy
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = (torch.float32, torch.int64, torch.bool)
_EDGES = ((math.nan, -math.nan), (math.inf, -math.inf), (0.0, -0.0, 0.5, -1.0, 1.0, 2.5, -100.0))
# How far a NaN spreads in these, or whether an infinity becomes one, is up to the algorithm.
_SPREAD_BY_ALGORITHM = ("_fft*", "convolution*", "grid_sampler*", "*batch_norm*", "*group_norm*")
# An op takes the samples of the OpInfo entry of its own name, and of those listed here.
_ALSO_FROM = {
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "adaptive_avg_pool3d",
    "_cdist_forward": "cdist",
    "_embedding_bag": "embedding_bag",
    "_fft_c2r": "irfft*",
    "_fft_r2c": "rfft*",
    "_local_scalar_dense": "item",
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit_no_training": "_native_batch_norm_legit",
    "_pdist_forward": "pdist",
    "_softmax": "softmax",
    "_to_copy": "to bool int long float half",
    "alias": "alias_copy",
    "col2im": "unfold",
    "convolution": "conv?d conv_transpose?d",
    "copy": "pad",
    "embedding_dense_backward": "embedding",
    "grid_sampler_2d": "grid_sample",
    "index": "__getitem__",
    "max_pool2d_with_indices": "max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "native_group_norm": "group_norm",
    "native_layer_norm": "layer_norm",
    "pow": "__rpow__",
    "reflection_pad1d": "pad",
    "reflection_pad2d": "pad",
    "reflection_pad3d": "pad",
    "replication_pad2d": "pad",
    "replication_pad3d": "pad",
    "upsample_bilinear2d": "interpolate",
    "upsample_nearest2d": "interpolate",
}
_MET_IN_BACKWARD = ("*_backward", "col2im")
_SIBLING_SUFFIXES = ("", "_", "_copy", "_forward_only")
_BATCH_NORM_FORMS = (
    "aten._native_batch_norm_legit.default",
    "aten._native_batch_norm_legit_no_training.default",
)
# Random entries reseed the generator round each call, which would hide that they draw from it.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@dataclass(frozen=True)
class Case:
    """One call, and the op or entry that it counts towards."""

    subject: str
    origin: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Whether it was recorded for another form of the op, and reshaped to fit this one.
    adapted: bool = False
    # Whether it returns statistics of random numbers, which every generator should agree on.
    summarised: bool = False

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def call(self, tensors: Iterator[Tensor]) -> list[Any]:
        args, kwargs = tree_map_only(Tensor, lambda _: next(tensors), (self.args, self.kwargs))
        return tree_leaves(self.function(*args, **kwargs))


def _distribution(op: Any, x: Tensor) -> Any:
    drawn = op(x.shape)
    return [(drawn < edge).float().mean().mul(10).round() for edge in (-1.28, 0, 0.3, 0.9, 1.28)]


def _dropped(op: Any, x: Tensor) -> Any:
    result, kept = op(x := x.nan_to_num(0, 0, 0), 0.2, True)
    return kept.float().mean().mul(10).round(), torch.where(kept, result, x / 0.8 + result)


def _shuffled(op: Any, x: Tensor) -> Any:
    order = op(x.numel())
    return order.sort().values, (order.diff() > 0).float().mean().mul(10).round()


# For the ops that OpInfo has no sample of, or none whose values can be judged.
_OWN_CASES: dict[str, Callable[[Any, Tensor], Any]] = {
    "atan2.out": lambda op, x: op(x - 1.5, x.flip(0) - 1.5, out=torch.empty_like(x)),
    "native_dropout.default": _dropped,
    "rand.default": _distribution,
    "randn.default": _distribution,
    "randperm.default": _shuffled,
    "sym_is_contiguous.default": lambda op, x: x * op(x) + op(x.T),
    "sym_numel.default": lambda op, x: x / op(x),
    "sym_size.int": lambda op, x: x / op(x, 1),
    "sym_storage_offset.default": lambda op, x: x + op(x[2:]) - op(x),
    "sym_stride.int": lambda op, x: x / op(x.T, 1),
}


def core_ops() -> list[OpOverload]:
    names = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    ops = (getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in parts)
    return sorted((op for op in ops if torch.Tag.core in op.tags), key=str)


def cases_of(op: OpOverload, first: int | None) -> list[Case]:
    """Each call that the op receives while eager runs its entries' samples."""
    if own_case := _OWN_CASES.get(str(op).removeprefix("aten.")):
        x = torch.rand(200, 250, generator=torch.Generator().manual_seed(0))[1:] + 1
        return [Case(str(op), "our own", partial(own_case, op), (x,), {}, summarised=True)]
    name = op.overloadpacket.__name__
    backward = any(fnmatchcase(name, pattern) for pattern in _MET_IN_BACKWARD)
    forward = name.removesuffix("_backward")
    patterns = f"{forward} {_ALSO_FROM.get(name) or _ALSO_FROM.get(forward, '')}".split()
    calls = [
        call
        for index, entry in enumerate(op_db)
        if any(fnmatchcase(entry.name.rpartition(".")[2], pattern) for pattern in patterns)
        for call in _dispatched(index, backward, first)
    ]
    function = _observing(op)
    own = [call for call in calls if call.function is op]
    cases = own or [adapted for call in calls if (adapted := _adapt(call, op))]
    return [replace(case, subject=str(op), function=function) for case in cases]


def entry_names() -> list[str]:
    return [entry.full_name for entry in op_db]


def cases_of_entry(name: str, first: int | None) -> list[Case]:
    """An entry's samples as a model would make them, through the public function."""
    entry = op_db[entry_names().index(name)]
    return [
        Case(name, origin, entry.op, (sample.input, *sample.args), sample.kwargs)
        for origin, sample in _samples(entry, DTYPES, False, first)
    ]


def some_of(cases: list[Case], count: int | None, seed: int) -> list[Case]:
    if count is not None and len(cases) > count:
        cases = random.Random(f"{seed} {cases[0].subject}").sample(cases, count)
    return [_detached(case) for case in cases]


def at_the_edges(case: Case) -> Iterator[Case]:
    """With about a third of each float operand replaced by values at which rules go astray."""
    only_finite = any(fnmatchcase(case.subject, f"aten.{name}") for name in _SPREAD_BY_ALGORITHM)
    # One kind at a time: a NaN would hide the others in any op that mixes values.
    for kind in _EDGES[-1:] if only_finite else _EDGES:
        own, draw = _detached(case), torch.Generator().manual_seed(0)
        for tensor in (t for t in own.tensors() if t.is_floating_point() and t.is_contiguous()):
            picks = torch.randint(len(kind), tensor.shape, generator=draw)
            edges = torch.tensor(kind, dtype=tensor.dtype)[picks]
            tensor.copy_(edges.where(torch.rand(tensor.shape, generator=draw) < 0.3, tensor))
        yield replace(own, origin=f"{own.origin}, with {kind}")


def _samples(
    entry: Any, dtypes: Any, requires_grad: bool, first: int | None
) -> Iterator[tuple[str, Any]]:
    for dtype in dtypes:
        if dtype in entry.supported_dtypes("cpu"):
            torch.manual_seed(0)
            samples = entry.sample_inputs("cpu", dtype, requires_grad=requires_grad)
            for number, sample in enumerate(islice(samples, first)):
                yield f"{entry.full_name} {str(dtype).removeprefix('torch.')} #{number}", sample


class _Recording(TorchDispatchMode):
    def __init__(self, origin: str, calls: list[Case]) -> None:
        super().__init__()
        self._origin, self._calls = origin, calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch.inference_mode(False):
            self._calls.append(_detached(Case(str(op), self._origin, op, args, kwargs)))
        with self:  # a composite op is recorded, and then the ops that it is made of
            result = op.decompose(*args, **kwargs)
        return op(*args, **kwargs) if result is NotImplemented else result


@cache
def _dispatched(index: int, backward: bool, first: int | None) -> list[Case]:
    entry = op_db[index]
    calls: list[Case] = []
    for origin, sample in _samples(entry, DTYPES[:1] if backward else DTYPES, backward, first):
        if not backward:
            with torch.inference_mode(), _Recording(origin, calls):
                entry.op(sample.input, *sample.args, **sample.kwargs)
            continue
        with torch.enable_grad():
            result = tree_leaves(entry.op(sample.input, *sample.args, **sample.kwargs))[0]
        if result.requires_grad:
            upstream = torch.randn_like(result)
            with _Recording(f"{origin}, backward", calls):
                result.backward(upstream)
    return calls


def _detached(case: Case) -> Case:
    """With tensors of its own, which keep their strides and their place in storage.

    Export would take a tensor that two calls share for one input.
    """

    def own(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_meta:
            return tensor.detach().clone()
        storage = copy.copy(tensor.untyped_storage())
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)

    args, kwargs = tree_map_only(Tensor, own, (case.args, case.kwargs))
    return replace(case, args=args, kwargs=kwargs)


def _adapt(call: Case, op: OpOverload) -> Case | None:
    """Python never picks some forms, such as `add.Scalar`. They borrow a sibling's operands."""
    source: Any = call.function
    if (str(source), str(op)) == _BATCH_NORM_FORMS:
        is_training = call.args[5]
        return (
            None if is_training else replace(call, args=call.args[:5] + call.args[6:], adapted=True)
        )
    name, wanted = op.overloadpacket.__name__, op._schema.arguments
    is_sibling = source.overloadpacket.__name__ in [name + suffix for suffix in _SIBLING_SUFFIXES]
    if not is_sibling or [a.name for a in source._schema.arguments] != [a.name for a in wanted]:
        return None
    args = list(call.args)
    for position, (arg, parameter) in enumerate(zip(call.args, wanted, strict=False)):
        if isinstance(arg, Tensor) and "number" in str(parameter.type):
            if not arg.numel():
                return None
            args[position] = arg.flatten()[0].item()
        elif isinstance(arg, int | float) and "Tensor" in str(parameter.type):
            return None
    return replace(call, args=tuple(args), adapted=True)


def _observing(op: OpOverload) -> Callable[..., Any]:
    """The op, returning also the arguments that it writes to."""
    written = [i for i, a in enumerate(op._schema.arguments) if a.alias_info and a.is_write]

    def call(*args: Any, **kwargs: Any) -> Any:
        args = tuple(arg.clone() if i in written else arg for i, arg in enumerate(args))
        return op(*args, **kwargs), [args[i] for i in written]

    return call
