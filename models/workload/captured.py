"""The folder in which `watch --capture` keeps a model: its pickle, and a file for each call."""

import json
import os
import pickle
import random
import re
import string
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import CrosspathError, describe
from crosspath.base.files import read_json, write_atomically
from crosspath.models.workload.live import Pickler, by_value_if_not_importable, dynamo_settings
from crosspath.models.workload.pickling import Contents, KeptPickler
from crosspath.models.workload.tree import leaves, map_tensors
from crosspath.models.workload.workload import Inputs
from crosspath.records.case import CAPTURE_FILE, ModelSpec

# A batch is often a view of the whole data set, which a pickle would take along.
_MOST_STORAGE_PER_VIEW = 4

_COUNTS = "counts.json"
_SHORTEST_TEXT = 8
# By the bytes that it takes.
_WIDE = {2: "àéîõüçñßøå", 3: "あいうえおかきくけこ", 4: "🌑🌒🌓🌔🌕🌖🌗🌘"}
_SALT = os.urandom(16).hex()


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


def save_counts(folder: Path, saved: Sequence[int], seen: Mapping[int, int], shapes: int) -> None:
    """`seen` counts the calls by their size. Each is put down to the nearest of the saved ones."""
    counts = [0] * len(saved)
    for size, count in seen.items():
        counts[min(range(len(saved)), key=lambda at: abs(saved[at] - size))] += count
    write_atomically(folder / _COUNTS, json.dumps({"calls": counts, "shapes": shapes}) + "\n")


def load_counts(spec: ModelSpec) -> tuple[list[int], int] | None:
    """How many calls each saved one stands for, and how many shapes they had, if that is known."""
    try:
        seen = read_json(Path(spec.source, _COUNTS), 1)
        counts, shapes = [*map(int, seen["calls"])], int(seen["shapes"])
    except (CrosspathError, ValueError, KeyError, TypeError):
        return None
    # A user may have added or removed a call's file.
    return (counts, shapes) if len(counts) == len(_call_files(spec)) and any(counts) else None


def load_model(spec: ModelSpec) -> tuple[nn.Module, dict[str, Any], Inputs]:
    """With Dynamo's settings as the program had them, and the first call."""
    module, settings = _load(spec, "model.pt")
    return module, settings, _load(spec, "call-0.pt")


def load_calls(spec: ModelSpec) -> list[Inputs]:
    return [_load(spec, file.name) for file in _call_files(spec)]


def _call_files(spec: ModelSpec) -> list[Path]:
    return sorted(Path(spec.source).glob("call-*.pt"), key=lambda file: (len(file.name), file))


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


def _load(spec: ModelSpec, name: str) -> Any:
    try:
        # Mapped, since most workers replace the weights by a snapshot's without reading them.
        return torch.load(Path(spec.source, name), "cpu", weights_only=False, mmap=True)
    except Exception as error:
        raise CrosspathError(
            f"{spec.name} could not be loaded: {describe(error)}",
            "A capture needs the packages and files that its program imported. Capture it again.",
        ) from error


def fillers(inputs: Inputs, models_own: Collection[str]) -> dict[str, str]:
    """A word or a pattern chooses what the model does, as does a string that the model holds."""
    strings = {leaf for _, leaf in leaves(inputs) if type(leaf) is str}
    return {text: _filler(text) for text in strings if is_prose(text) and text not in models_own}


def is_prose(text: str) -> bool:
    has_words = bool(re.search(r"\s", text)) or not text.isascii()
    is_einsum = re.fullmatch(r"[\w ,.()]*->[\w ,.()]*", text)
    return len(text.encode(errors="replace")) >= _SHORTEST_TEXT and has_words and not is_einsum


def _filler(text: str) -> str:
    """As many characters and bytes. Texts that were equal, or that differed, still do."""
    draw = random.Random(_SALT + ascii(text)).choice

    def like(character: str) -> str:
        if not character.isascii():
            return draw(_WIDE[len(character.encode(errors="surrogatepass"))])
        if character.isalnum():
            return draw(string.digits if character.isdigit() else string.ascii_lowercase)
        return character

    return "".join(map(like, text))
