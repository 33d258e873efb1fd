"""`--inputs FILE`: the user's own tensors, in place of those that the model was built with."""

import inspect
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy
import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError, first_line, suggest
from crosspath.base.notices import Notice, notice
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs, Workload, positional_names
from crosspath.records.case import ModelSpec

_HOW_TO_WRITE = (
    "Write numeric arrays by name, with safetensors.torch.save_file({'x': x}, FILE) or "
    "numpy.savez(FILE, x=x)."
)


def read(file: str) -> dict[str, Tensor]:
    name = Path(file).name
    try:
        given = _read_npz(file) if file.endswith(".npz") else _read_safetensors(file)
    except Exception as error:
        why = first_line(error).rstrip(".")
        raise CrosspathError(f"--inputs {name} could not be read: {why}.", _HOW_TO_WRITE) from error
    if not given:
        raise CrosspathError(f"--inputs {name} holds no tensor.", _HOW_TO_WRITE)
    return given


def refuse_unknown_names(given: Iterable[str], known: Collection[str], spec: ModelSpec) -> None:
    for name in given:
        if name not in known:
            raise CrosspathError(
                f"--inputs holds {name!r}, which the forward() of {spec.name} does not take."
                f"{suggest(name, known)}",
                f"Name each tensor after a parameter: {', '.join(known) or 'it has none'}.",
            )


def install(workload: Workload, given: Mapping[str, Tensor], spec: ModelSpec) -> Notice:
    """Inputs that `given` does not name stay as built."""
    names = workload.input_names(workload.inputs)
    built = dict(zip(names, workload.inputs.tensors(), strict=True))
    parameters = inspect.signature(workload.module.forward).parameters.values()
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        named = [p.name for p in parameters if p.kind != p.VAR_POSITIONAL]
        refuse_unknown_names(given, dict.fromkeys([*named, *built]), spec)
    fitted = {name: _fitted(tensor, built.get(name), workload) for name, tensor in given.items()}
    order = iter(names)
    inputs = map_tensors(workload.inputs, lambda tensor: fitted.get(next(order), tensor))
    args, kwargs = list(inputs.args), dict(inputs.kwargs)
    by_position = positional_names(workload.module)[: len(args)]
    for name in (name for name in fitted if name not in built):
        if name in by_position:
            args[by_position.index(name)] = fitted[name]
        else:
            kwargs[name] = fitted[name]
    workload.inputs = Inputs(tuple(args), kwargs)
    file = Path(spec.inputs_file or "").name
    kept = [name for name in workload.input_names(workload.inputs) if name not in given]
    return notice("own-inputs", file=file, given=", ".join(given), kept=", ".join(kept))


def _fitted(tensor: Tensor, replaced: Tensor | None, workload: Workload) -> Tensor:
    """Floats take the model's precision: NumPy writes float64 unasked, and has no bfloat16."""
    models_own = [*([] if replaced is None else [replaced]), *workload.module.parameters()]
    dtype = next((t.dtype for t in models_own if t.is_floating_point()), tensor.dtype)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _read_safetensors(file: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    # Copied, so that no tensor is a view of the whole mapped file.
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def _read_npz(file: str) -> dict[str, Tensor]:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is not an archive of arrays")
    given = {}
    with numpy.load(file, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                array = archive[name]
                given[name] = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
            except (ValueError, TypeError, AttributeError) as error:
                raise ValueError(f"{name!r} is not an array of numbers") from error
    return given
