"""Other inputs of the example's shapes, dtypes and strides. docs/wrong-results.md lists them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from crosspath.models.workload.workload import Inputs, Workload
from crosspath.verify.judge import MASK_FILL

# From a tensor and a source of randomness to its new values, or None to leave it.
Change = Callable[[Tensor, torch.Generator], Tensor | None]


def fuzzed_inputs(workload: Workload, stress: bool, seed: int) -> Iterator[tuple[str, Inputs]]:
    """Those that differ from the example, the most telling first."""
    example = workload.inputs
    kinds = [
        _kind(*pair) for pair in zip(workload.input_names(example), example.tensors(), strict=True)
    ]
    for name, changes in (EXTREME if stress else PLAUSIBLE).items():
        inputs, draw, differs = example.fresh(), torch.Generator().manual_seed(seed), False
        for kind, tensor in zip(kinds, inputs.tensors(), strict=True):
            old = tensor.detach().cpu()
            if kind in changes and (new := changes[kind](old, draw)) is not None:
                differs |= not new.to(old.dtype).equal(old)
                tensor.detach().copy_(new)
        if differs:
            yield name, inputs


def _kind(name: str, tensor: Tensor) -> str | None:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not (is_plain and tensor.ndim and tensor.numel() > 1) or tensor.is_complex():
        return None
    if any(
        step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        return None  # its elements cannot differ along that axis
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return None
    if tensor.dtype == torch.bool or (
        "mask" in name.lower() and ((tensor == 0) | (tensor == 1)).all()
    ):
        return "mask"
    if not tensor.is_floating_point():
        return "index"
    filled = tensor <= MASK_FILL
    return "mask" if filled.any() and (filled | (tensor == 0)).all() else "value"


def _off(mask: Tensor) -> Tensor:
    """The value that is not the first position's, which is taken to be attended to."""
    first = mask.flatten()[0]
    if mask.min() != mask.max():
        return mask.min() if first == mask.max() else mask.max()
    return (first == 0).to(mask.dtype)


def _positions(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.shape[-1]).expand(tensor.shape)


def _padded(mask: Tensor, draw: torch.Generator) -> Tensor:
    length = mask.shape[-1]
    kept = torch.randint(max(length // 2, 1), max(length, 2), (*mask.shape[:-1], 1), generator=draw)
    return mask.where(_positions(mask) < kept, _off(mask))


def _with_holes(mask: Tensor, draw: torch.Generator) -> Tensor:
    kept = (torch.rand(mask.shape, generator=draw) > 0.25) | (_positions(mask) == 0)
    return mask.where(kept, _off(mask))


def _repeated(index: Tensor, draw: torch.Generator) -> Tensor:
    """Order and range are kept, so that offsets stay offsets."""
    return index.flatten()[torch.arange(index.numel()) // 2 * 2].view(index.shape)


def _shuffled(index: Tensor, draw: torch.Generator) -> Tensor | None:
    if (index.long().diff() >= 0).all():
        return None  # positions, offsets or lengths, whose order may be promised
    return index[..., torch.randperm(index.shape[-1], generator=draw)]


def _fresh(values: Tensor, draw: torch.Generator) -> Tensor:
    exact = values.double().nan_to_num(0, 0, 0)
    drawn = exact.mean() + exact.std() * torch.randn(values.shape, generator=draw)
    return drawn.clamp(exact.min(), exact.max())


def _tied(values: Tensor, draw: torch.Generator) -> Tensor:
    """Each value becomes one of four of the example's own."""
    flat = values.flatten()
    levels = flat[torch.randint(flat.numel(), (4,), generator=draw)]
    return levels[torch.randint(4, values.shape, generator=draw)]


def _sprinkled(value: Callable[[Tensor], float], share: float = 0.05) -> Change:
    def change(tensor: Tensor, draw: torch.Generator) -> Tensor:
        chosen = torch.rand(tensor.shape, generator=draw) < share
        chosen.view(-1)[-1] = True
        return tensor.masked_fill(chosen, value(tensor))

    return change


def _scaled_to(size: Callable[[torch.finfo], float]) -> Change:
    return lambda x, _: x.double() / x.abs().max().double() * size(torch.finfo(x.dtype))


def _beyond(index: Tensor) -> int:
    return min(2 * int(index.max()) + 1_000_000, torch.iinfo(index.dtype).max)


# For each variant, what happens to each kind of input.
PLAUSIBLE: dict[str, dict[str | None, Change]] = {
    "repeated indices": {"index": _repeated},
    "padding": {"mask": _padded},
    "fresh values": {"value": _fresh, "index": _shuffled},
    "ties": {"value": _tied},
    "zeros": {"value": _sprinkled(lambda _: 0, share=0.5)},
    "other signs": {"value": lambda values, _: -values},
    "another mask": {"mask": _with_holes},
}
EXTREME: dict[str, dict[str | None, Change]] = {
    "NaN": {"value": _sprinkled(lambda _: torch.nan)},
    "infinity": {"value": _sprinkled(lambda _: torch.inf)},
    "huge values": {"value": _scaled_to(lambda limits: limits.max / 16)},
    "tiny values": {"value": _scaled_to(lambda limits: limits.tiny * 4)},
    "everything masked": {"mask": lambda mask, _: torch.full_like(mask, _off(mask).item())},
    "a negative index": {"index": _sprinkled(lambda index: -index.is_signed(), share=0)},
    "an index out of range": {"index": _sprinkled(_beyond, share=0)},
}
