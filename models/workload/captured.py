"""The folder in which `watch --capture` keeps a model: its pickle, and a file for each call."""

import json
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.cases import CAPTURE_FILE, Recipe
from crosspath.base.errors import CrosspathError, describe
from crosspath.models.workload.filler import is_prose
from crosspath.models.workload.live import Pickler, by_value_if_not_importable, dynamo_settings
from crosspath.models.workload.pickling import Contents, KeptPickler
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs

# A batch is often a view of the whole data set, which a pickle would take along.
_MOST_STORAGE_PER_VIEW = 4


def _same(value: Any) -> Any:
    """Stored captures name this."""
    return value


def save_model(module: nn.Module, folder: Path) -> set[str]:
    """Returns the prose in its code and its data."""
    contents = _save((module, dynamo_settings()), folder / "model.pt", {})
    return set(filter(is_prose, contents.strings | contents.reached))


def save_call(inputs: Inputs, folder: Path, number: int, stand_ins: Mapping[str, str]) -> int:
    """Returns its size. With its first call, the folder becomes a model."""
    file = folder / f"call-{number}.pt"
    _save(map_tensors(inputs, _on_its_own), file, stand_ins)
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


def _save(value: Any, file: Path, stand_ins: Mapping[str, str]) -> Contents:
    contents = Contents()

    class Capturing(KeptPickler, Pickler):
        def dump(self, value: Any) -> None:
            self.contents, self.stand_ins = contents, stand_ins
            super().dump(value)

    partial = file.with_name(f".{file.name}.partial")
    pickling = SimpleNamespace(Pickler=Capturing, dump=pickle.dump, __name__=__name__)
    try:
        with by_value_if_not_importable():
            torch.save(value, partial, pickling, pickle.HIGHEST_PROTOCOL)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return contents


def _load(recipe: Recipe, name: str) -> Any:
    try:
        return torch.load(Path(recipe.source, name), map_location="cpu", weights_only=False)
    except Exception as error:
        raise CrosspathError(
            f"{recipe.name} could not be loaded: {describe(error)}",
            "A capture needs the packages and files that its program imported. Capture it again.",
        ) from error
