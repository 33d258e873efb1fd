"""One file of weights and inputs that every worker loads."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from crosspath.models.workload.module_state import SCALARS, UnfilledSlots, read_slots, write_slot
from crosspath.models.workload.quantised import prepare_all
from crosspath.models.workload.tree import leaves, map_tensors, tensors
from crosspath.models.workload.workload import Workload

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def save_snapshot(workload: Workload, file: Path) -> None:
    workload.unfilled = workload.unfilled or UnfilledSlots(workload.module)
    torch.save(_contents(workload), file, pickle_module=cloudpickle)


def load_snapshot(workload: Workload, file: Path, device: str) -> None:
    """Replaces the workload's data with the file's, on `device`."""
    unfilled = workload.unfilled = workload.unfilled or UnfilledSlots(workload.module)
    for name, value in read_slots(workload.module).items():
        if isinstance(value, Tensor):  # freed first, so that two sets are never held at once
            write_slot(workload.module, name, torch.empty(0))
    contents = torch.load(file, map_location=device, weights_only=False, mmap=device != "cpu")
    unfilled.empty(contents["slots"], workload.effects.python_state)
    _install(workload, contents)


def cast(workload: Workload, dtype: torch.dtype | None, device: str | None = None) -> None:
    """Like `Module.to`, for inputs and plain attributes too, keeping ties, views and strides."""
    _install(workload, cast_values(_contents(workload), dtype, device))


def cast_values(
    values: Any, dtype: torch.dtype | None, device: str | None = None, copy: bool = False
) -> Any:
    """With `copy`, the result shares no memory with `values`, and has their `.grad` too."""
    return map_tensors(values, _converter(dtype, device, copy))


def fingerprint(workload: Workload) -> str:
    """A hash of the weights and of the first call's inputs."""
    digest = hashlib.sha256()
    weights = tensors(read_slots(workload.module))
    for leaf in [*weights, *(leaf for _, leaf in leaves(workload.inputs))]:
        if isinstance(leaf, SCALARS):
            digest.update(repr(leaf).encode())
        elif isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode())
            if _is_plain(leaf) and leaf.numel():
                flat = (
                    leaf.detach().cpu().resolve_conj().contiguous().as_strided([leaf.numel()], [1])
                )
                digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def data_bytes(workload: Workload, as_dtype: torch.dtype | None = None) -> int:
    held = {id(tensor): tensor for tensor in tensors(_contents(workload))}
    return sum(t.numel() * _cast_dtype(t, as_dtype).itemsize for t in held.values())


def _cast_dtype(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and tensor.dtype in _CASTABLE else tensor.dtype


def _contents(workload: Workload) -> dict[str, Any]:
    slots = read_slots(workload.module)
    return {"slots": slots, "inputs": workload.inputs, "calls": workload.calls}


def _install(workload: Workload, contents: dict[str, Any]) -> None:
    for name, value in contents["slots"].items():
        write_slot(workload.module, name, value)
    workload.inputs, workload.calls = contents["inputs"], contents["calls"]
    prepare_all(workload.module)


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_quantized or tensor.is_nested)


def _converter(
    dtype: torch.dtype | None, device: str | None, copy: bool
) -> Callable[[Tensor], Tensor]:
    done: dict[int, Tensor] = {}
    storages: dict[tuple[Any, ...], Tensor] = {}

    def convert(tensor: Tensor) -> Tensor:
        wanted = _cast_dtype(tensor, dtype)
        if not _is_plain(tensor) or tensor.is_conj() or not tensor.numel():
            return tensor.detach().to(device, wanted, copy=copy)
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr(), tensor.dtype)
        if key not in storages:
            storages[key] = tensor.detach().new_empty(0).set_(storage).to(device, wanted, copy=copy)
        view = storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.detach()

    def convert_once(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            converted = convert(tensor)
            if isinstance(tensor, nn.Parameter):
                converted = nn.Parameter(converted, tensor.requires_grad)
            elif tensor.requires_grad and tensor.is_leaf:
                converted.requires_grad_()
            if copy and tensor.is_leaf and tensor.grad is not None:
                converted.grad = convert(tensor.grad)
            vars(converted).update(vars(tensor))  # marks such as `mark_dynamic` live here
            done[id(tensor)] = converted
        return done[id(tensor)]

    return convert_once
