"""From a model's name to its spec, with every check that needs nothing run."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError, suggest
from crosspath.base.files import read_json, refuse_newer_format
from crosspath.engine.catalog import blocks
from crosspath.records.case import (
    CAPTURE_FILE,
    CAPTURE_SIZES,
    HF_SIZES,
    VISION_LIBRARIES,
    VISION_SIZES,
    Decoding,
    ModelSpec,
    refuse_unknown_params,
)

DECODE = "decode:"
INPUT_SUFFIXES = (".safetensors", ".npz")
FORMS = (
    "A model is a reference block, FILE.py[:FUNCTION], package.module:FUNCTION, hf:ID, "
    "timm:NAME, torchvision:NAME, FILE.pt2 or a folder from `watch --capture`."
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def model_names(models: Any) -> list[str]:
    listed = models if isinstance(models, list | tuple) else [models]
    for model in listed:
        if not isinstance(model, str | os.PathLike):
            raise CrosspathError(
                f"a {type(model).__name__} is not a model's name.",
                f"{FORMS} For a live module, use crosspath.compare.",
            )
    return [os.fspath(model) for model in listed]


def parse_specs(
    models: Any, params: Mapping[str, Any], root: Path | None = None, optional: Iterable[str] = ()
) -> list[ModelSpec]:
    """`optional` lists keys of `params` that no model has to take."""
    names = model_names(models)
    if not names:
        raise CrosspathError("no model was named.", "Try `llama`; `crosspath models` lists more.")
    names = [each for name in names for each in _captures_in(name, root or Path.cwd()) or [name]]
    specs = [parse_spec(name, root) for name in dict.fromkeys(names)]
    if all(spec.sizes is not None for spec in specs):
        known = [key for spec in specs for key in spec.sizes or ()]
        refuse_unknown_params(params.keys() - set(optional), known, names)
    may_lack = frozenset(params if len(specs) > 1 else optional)
    return [with_params(replace(spec, optional=may_lack), params) for spec in specs]


def with_params(spec: ModelSpec, params: Mapping[str, Any]) -> ModelSpec:
    if spec.sizes is not None:
        params = {key: value for key, value in params.items() if key in spec.sizes}
        for key, value in params.items():
            if type(spec.sizes[key]) is bool:
                if type(value) is not bool:
                    raise CrosspathError(
                        f"{key}={value!r} is not a choice for {spec.name}.", "Give true or false."
                    )
            elif type(value) is not int or value < 1:
                raise CrosspathError(
                    f"{key}={value!r} is not a size for {spec.name}.",
                    "Give a whole number, 1 or more.",
                )
    return replace(spec, params={**spec.params, **params})


def with_loading_options(
    specs: Sequence[ModelSpec],
    random_weights: bool = False,
    remote_code: bool = False,
    inputs_file: str | os.PathLike[str] | None = None,
) -> list[ModelSpec]:
    """Applies each option to the models that take it."""
    if random_weights and not any(spec.is_from_library for spec in specs):
        raise _none_named("--random-weights", "hf:, timm: and torchvision:")
    if remote_code and not any(spec.kind == "hf" for spec in specs):
        raise _none_named("--trust-remote-code", "hf:")
    file = None if inputs_file is None else _inputs_file(os.fspath(inputs_file))
    return [
        replace(
            spec,
            random_weights=random_weights and spec.is_from_library,
            remote_code=remote_code and spec.kind == "hf",
            inputs_file=file,
        )
        for spec in specs
    ]


def _none_named(flag: str, forms: str) -> CrosspathError:
    return CrosspathError(
        f"{flag} is for {forms} models, and none was named.", f"Leave {flag} out."
    )


def parse_spec(name: str, root: Path | None = None) -> ModelSpec:
    """Files and packages are looked for in `root`, the working folder by default."""
    root = root or Path.cwd()
    if block := blocks().get(name):
        return ModelSpec(name, "block", block.module, sizes=block.sizes)
    if name.startswith(DECODE):
        return decoding(parse_spec(name.removeprefix(DECODE), root), Decoding(), name)
    if name.startswith("hf:"):
        return _hugging_face(name, root)
    if name.partition(":")[0] in VISION_LIBRARIES and ":" in name:
        return _vision(name)
    if os.path.isfile(root / name / CAPTURE_FILE):  # noqa: PTH113
        return _captured(name, root)
    if name.endswith(".pt2"):
        return ModelSpec(name, "pt2", str(_existing(name, root)), sizes={})
    source, colon, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    if source.endswith(".py"):
        file = _existing(source, root)
        search = (str(file.parent), str(root), *sys.path)
        return ModelSpec(name, "file", str(file), function or "build", import_path=search)
    if colon and function and _DOTTED_NAME.fullmatch(source):
        return ModelSpec(name, "module", source, function, import_path=(str(root), *sys.path))
    nearby = [*blocks(), *(file.name for file in root.glob("*.py"))]
    if _HUB_ID.fullmatch(name) or os.path.isfile(root / name / "config.json"):  # noqa: PTH113
        nearby = [f"hf:{name}"]
    raise CrosspathError(
        f"there is no model {name!r}.{suggest(name, nearby)}",
        f"{FORMS} `crosspath models` lists the blocks.",
    )


def decoding(spec: ModelSpec, how: Decoding, name: str | None = None) -> ModelSpec:
    if spec.kind != "hf" and spec.source != blocks()["llama-model"].module:
        raise CrosspathError(
            f"{spec.name} is not a language model that crosspath can decode with.",
            "Name llama-model, or a transformers model as hf:ID or hf:FOLDER.",
        )
    return replace(spec, name=name or spec.name, decoding=how)


def _captures_in(name: str, root: Path) -> list[str]:
    """The folder that was given to --capture stands for all the models in it."""
    is_folder = name and name not in blocks() and os.path.isdir(root / name)  # noqa: PTH112
    files = sorted((root / name).glob(f"*/{CAPTURE_FILE}")) if is_folder else []
    return [str(Path(name, file.parent.name)) for file in files]


def _captured(name: str, root: Path) -> ModelSpec:
    folder = Path(os.path.normpath((root / name).absolute()))
    try:
        about = read_json(folder / CAPTURE_FILE, 1)
        refuse_newer_format(folder / CAPTURE_FILE, about, 1)
        python, theirs = about["python"], [*map(str, about["import_path"])]
    except (ValueError, KeyError, TypeError) as error:
        raise CrosspathError(f"{name} is not a whole capture.", "Capture it again.") from error
    if python != "{}.{}".format(*sys.version_info):
        raise CrosspathError(
            f"{name} was captured under Python {python}, and holds its bytecode.",
            "Install crosspath in that program's environment, and run it from there.",
        )
    # The program's own folder comes first, as it did there, but not its copy of torch.
    search = (*theirs[:1], *sys.path, *theirs)
    return ModelSpec(name, "captured", str(folder), sizes=CAPTURE_SIZES, import_path=search)


def _require_package(package: str, name: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise CrosspathError(
            f"{name} needs {package}, which is not installed.", f"Run: pip install {package}"
        )


def _vision(name: str) -> ModelSpec:
    library, _, model = name.partition(":")
    if not model:
        raise CrosspathError(f"{name} needs a model's name.", f"Try {library}:resnet18.")
    _require_package(library, name)
    return ModelSpec(
        name, "timm" if library == "timm" else "torchvision", model, sizes=VISION_SIZES
    )


def _hugging_face(name: str, root: Path) -> ModelSpec:
    if name == "hf:":
        raise CrosspathError("hf: needs a model ID.", "Try hf:distilbert/distilgpt2.")
    _require_package("transformers", name)
    source = name.removeprefix("hf:")
    folder = root / Path(source).expanduser()
    if (folder / "config.json").is_file():
        return ModelSpec(name, "hf", os.path.normpath(folder.absolute()), sizes=HF_SIZES)
    if folder.is_dir():
        raise CrosspathError(
            f"the folder {source} has no config.json.", "Name one that save_pretrained() wrote."
        )
    if source.startswith((".", "/", "~")):
        raise CrosspathError(f"there is no folder {source}.", f"A relative path starts at {root}.")
    return ModelSpec(name, "hf", source, sizes=HF_SIZES)


def _inputs_file(name: str) -> str:
    if not name.endswith(INPUT_SUFFIXES):
        raise CrosspathError(
            f"--inputs takes a .safetensors or .npz file, which {name!r} is not.",
            "Write one with safetensors.torch.save_file or numpy.savez; a pickle can run code.",
        )
    return str(_existing(name, Path.cwd()))


def _existing(name: str, root: Path) -> Path:
    file = root / Path(name).expanduser()
    if not file.is_file():
        nearby = [str(Path(name).with_name(f.name)) for f in file.parent.glob(f"*{file.suffix}")]
        raise CrosspathError(
            f"there is no file {name}.{suggest(name, nearby)}", f"A relative path starts at {root}."
        )
    return Path(os.path.normpath(file.absolute()))
