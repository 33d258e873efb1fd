"""The folder in which `watch --capture` keeps a model: its pickle, and a file for each call."""

import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.cases import CAPTURE_FILE, Recipe
from crosspath.base.errors import CrosspathError, describe
from crosspath.capture.internals.module_calls import uncompiled
from crosspath.models.workload.live import Pickler, by_value_if_not_importable, dynamo_settings
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs

# A batch is often a view of the whole data set, which a pickle would take along.
_MOST_STORAGE_PER_VIEW = 4


class _Pickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (original := uncompiled(value)) is not value:
            return _same, (original,)
        return super().reducer_override(value)


def _same(value: Any) -> Any:
    return value


def save_model(module: nn.Module, folder: Path) -> None:
    _save((module, dynamo_settings()), folder / "model.pt")


def save_call(inputs: Inputs, folder: Path, number: int) -> int:
    """Returns its size. With its first call, the folder becomes a model."""
    file = folder / f"call-{number}.pt"
    _save(map_tensors(inputs, _on_its_own), file)
    if not number:
        about = {
            "format": 1,
            "python": "{}.{}".format(*sys.version_info),
            "import_path": [str(Path(entry).absolute()) for entry in sys.path],
        }
        partial = folder / f".{CAPTURE_FILE}.partial"
        partial.write_text(json.dumps(about, indent=1) + "\n", encoding="utf-8")
        partial.replace(folder / CAPTURE_FILE)
    return file.stat().st_size


def load_model(recipe: Recipe) -> tuple[nn.Module, dict[str, Any], Inputs]:
    """With Dynamo's settings as the program had them, and the first call."""
    module, settings = _load(recipe, "model.pt")
    return module, settings, _load(recipe, "call-0.pt")


def load_calls(recipe: Recipe) -> list[Inputs]:
    files = sorted(Path(recipe.source).glob("call-*.pt"))
    return [_load(recipe, file.name) for file in files]


def _on_its_own(tensor: Tensor) -> Tensor:
    plain = tensor.detach() if tensor.grad_fn else tensor
    if type(plain) is not Tensor or plain.layout != torch.strided:
        return plain
    is_sliver = plain.untyped_storage().nbytes() > _MOST_STORAGE_PER_VIEW * plain.nbytes
    return plain.detach().clone() if is_sliver else plain


def _save(value: Any, file: Path) -> None:
    partial = file.with_name(f".{file.name}.partial")
    pickling = SimpleNamespace(Pickler=_Pickler, dump=pickle.dump, __name__=__name__)
    try:
        with by_value_if_not_importable():
            torch.save(value, partial, pickling, pickle.HIGHEST_PROTOCOL)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _load(recipe: Recipe, name: str) -> Any:
    try:
        return torch.load(Path(recipe.source, name), map_location="cpu", weights_only=False)
    except Exception as error:
        raise CrosspathError(
            f"{recipe.name} could not be loaded: {describe(error)}",
            "A capture needs the packages and files that its program imported. Capture it again.",
        ) from error
