"""`hf:ID`: a transformers model, from the hub or from a folder."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from crosspath.base.errors import CrosspathError, first_line
from crosspath.base.notices import Notice, notice
from crosspath.models.workload import hf_layers
from crosspath.models.workload.hf_inputs import InputMaker
from crosspath.models.workload.own_inputs import refuse_unknown_names
from crosspath.models.workload.parallel_init import ParallelInit
from crosspath.models.workload.workload import Inputs
from crosspath.records.case import HF_SIZES, ModelSpec
from crosspath.runtime import machine

_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
_SLOW_TO_DRAW_BYTES = 4 * 10**9


class HuggingFaceModel:
    """What a model's config tells. Only `load` touches the weights."""

    def __init__(self, spec: ModelSpec, prefer_cached: bool) -> None:
        self._spec = spec
        self._config, self._class = _open(spec, prefer_cached)
        preprocessor = functools.cache(functools.partial(_preprocessor, spec, prefer_cached))
        self._inputs = InputMaker(spec.name, self._config, self._class, preprocessor)
        # For each `--set` key that this model cannot take, why.
        self.refused_keys: dict[str, str] = {}
        if not self._inputs.takes_seq:
            self.refused_keys["seq"] = f"it takes {self._inputs.main} of a fixed size"
        if spec.inputs_file:
            self.refused_keys |= dict.fromkeys(("batch", "seq"), "--inputs decides the shapes")
        if not hf_layers.stack_depths(self._config):
            self.refused_keys["layers"] = "its config gives no number of layers"

    def require_keys(self, keys: Iterable[str]) -> None:
        for key in sorted(set(keys) & self.refused_keys.keys()):
            others = ", ".join(other for other in HF_SIZES if other not in self.refused_keys)
            raise CrosspathError(
                f"{self._spec.name} has no {key} to set: {self.refused_keys[key]}.",
                f"The keys are: {others}." if others else "It takes no settings.",
            )

    def as_a_decoder(self) -> Any:
        """Its config, if crosspath can decode with it."""
        from crosspath.models.hf_generation import refuse_undrivable

        refuse_undrivable(self._spec, self._config, self._class)
        return self._config

    def inputs(self, params: Mapping[str, Any]) -> Inputs:
        made = self._inputs.tensors(params.get("batch", HF_SIZES["batch"]), params.get("seq"))
        return Inputs((), made | self._inputs.switches())

    def inputs_beside(self, given: Mapping[str, Tensor]) -> Inputs:
        """What goes with the user's own tensors. No random tensor would suit them."""
        # Its **kwargs would swallow a misspelt name.
        refuse_unknown_names(given, self._inputs.parameters, self._spec)
        if self._inputs.has_decoder and not any(name in given for name in _DECODER_INPUTS):
            raise CrosspathError(
                f"{self._spec.name} has a decoder, and --inputs holds nothing for it.",
                "Add decoder_input_ids to the file.",
            )
        return Inputs((), self._inputs.switches())

    def count_tokens(self, inputs: Inputs) -> int | None:
        given = inputs.kwargs
        if "input_ids" not in given or "pixel_values" in given:
            return None
        return sum(given[key].numel() for key in ("input_ids", "decoder_input_ids") if key in given)

    def load(self, layers: int | None, with_weights: bool) -> tuple[nn.Module, list[Notice]]:
        """The model in float32, and notes on its weights."""
        spec, config = self._spec, copy.deepcopy(self._config)
        if layers:
            hf_layers.set_layers(config, layers)
        with_weights = with_weights and torch.get_default_device().type != "meta"
        if with_weights and not spec.random_weights:
            return self._load_checkpoint(config, layers)
        is_large = with_weights and self._bytes_if_they_fit(config) > _SLOW_TO_DRAW_BYTES
        with ParallelInit() if is_large else contextlib.nullcontext():
            model = self._from_config(config)
        return model, [notice("random-weights")] if spec.random_weights else []

    def _from_config(self, config: Any) -> nn.Module:
        return self._class._from_config(config, dtype=torch.float32).eval()

    def _bytes_if_they_fit(self, config: Any) -> int:
        if self._spec.remote_code:  # a repository's own code need not work on the meta device
            return 0
        with torch.device("meta"):
            needed = sum(p.nbytes for p in self._from_config(copy.deepcopy(config)).parameters())
        if needed > (free := machine.available_memory()):
            raise CrosspathError(
                f"{self._spec.name} is built in float32, which takes {needed / 1e9:.0f} GB, and "
                f"{free / 1e9:.0f} GB of memory is free.",
                "Take fewer layers, as with --set layers=2.",
            )
        return needed

    def _load_checkpoint(self, config: Any, layers: int | None) -> tuple[nn.Module, list[Notice]]:
        spec = self._spec
        if layers and layers > (stored := min(hf_layers.stack_depths(self._config))):
            raise CrosspathError(
                f"{spec.name} has weights for a stack of {stored}, not for layers={layers}.",
                "Set fewer layers, or pass --random-weights.",
            )
        try:
            model, report = self._class.from_pretrained(
                spec.source,
                config=config,
                dtype=torch.float32,
                trust_remote_code=spec.remote_code,
                output_loading_info=True,
            )
        except OSError as error:
            _refuse_gated(spec, error)
            raise CrosspathError(
                f"the weights of {spec.name} could not be loaded: {first_line(error)}",
                "Pass --random-weights to build it from its config alone.",
            ) from error
        return model, list(_notes_on_checkpoint(spec, sorted(report["missing_keys"])))


def _notes_on_checkpoint(spec: ModelSpec, missing: list[str]) -> Iterator[Notice]:
    if missing:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        yield notice("missing-weights", names=missing[0] + more)
    # A download lies in a folder that is named after its commit.
    if not Path(spec.source).is_dir():
        cached = try_to_load_from_cache(spec.source, "config.json")
        if isinstance(cached, str):
            yield notice("hub-revision", revision=Path(cached).parent.name)


def preprocessor_of(spec: ModelSpec) -> Any:
    """The checkpoint's processor, or else its tokenizer or the like. None if it has none."""
    found = _preprocessor(spec, False, "AutoProcessor")
    return None if found is not None and knows_no_words(found) else found


def knows_no_words(tokenizer: Any) -> bool:
    """With no files for one, transformers makes a tokenizer that has only its special tokens."""
    special = getattr(tokenizer, "all_special_tokens", None)
    return special is not None and len(tokenizer) <= len(special) + 1


def _preprocessor(spec: ModelSpec, prefer_cached: bool, auto_class: str) -> Any:
    try:
        return getattr(transformers, auto_class).from_pretrained(
            spec.source, trust_remote_code=spec.remote_code, local_files_only=prefer_cached
        )
    except Exception:  # a checkpoint need not have one, and each class fails in its own way
        return None


def _open(spec: ModelSpec, prefer_cached: bool) -> tuple[Any, Any]:
    if prefer_cached:
        with contextlib.suppress(OSError, ValueError):  # the hub is asked next, and says why
            return _config_and_class(spec, local_files_only=True)
    try:
        return _config_and_class(spec, local_files_only=False)
    except (OSError, ValueError) as error:
        _refuse_gated(spec, error)
        raise CrosspathError(
            f"{spec.name} could not be loaded: {first_line(error)}",
            "Check the ID, and that this machine can reach the hub or has the model cached."
            if isinstance(error, OSError)
            else "Check its config.json, or upgrade transformers.",
        ) from error


def _refuse_gated(spec: ModelSpec, error: Exception) -> None:
    if isinstance(error.__cause__, GatedRepoError):
        raise CrosspathError(
            f"{spec.name} is a gated repository, and this machine has no access to it.",
            "Accept its licence on its page at the hub, then set HF_TOKEN or run `hf auth login`.",
        ) from error


def _config_and_class(spec: ModelSpec, local_files_only: bool) -> tuple[Any, Any]:
    """The class is the one that the checkpoint was saved from, so that its head is included."""
    where = {"local_files_only": local_files_only}
    stored, _ = transformers.PreTrainedConfig.get_config_dict(spec.source, **where)
    names = stored.get("architectures") or []
    built_in = next((name for name in names if hasattr(transformers, name)), None)
    own_code = _own_model_code(stored.get("auto_map") or {}, names)
    known_type = stored.get("model_type") in transformers.CONFIG_MAPPING
    needs_own_code = (own_code and not built_in) or (stored.get("auto_map") and not known_type)
    if needs_own_code and not spec.remote_code:
        raise CrosspathError(
            f"{spec.name} needs Python code from its own repository, which is not run unasked.",
            "Read that code, and pass --trust-remote-code if you trust it.",
        )
    config = transformers.AutoConfig.from_pretrained(
        spec.source, trust_remote_code=spec.remote_code, **where
    )
    if own_code and spec.remote_code:
        return config, get_class_from_dynamic_module(own_code, spec.source, **where)
    if built_in:
        return config, getattr(transformers, built_in)
    if type(config) not in transformers.MODEL_MAPPING:
        raise ValueError(f"transformers has no model class for {config.model_type!r}")
    found = transformers.MODEL_MAPPING[type(config)]
    return config, found[0] if isinstance(found, tuple) else found


def _own_model_code(auto_map: Mapping[str, Any], architectures: list[str]) -> str | None:
    """The repository's own model class, as MODULE.CLASS."""
    classes = [target for auto, target in auto_map.items() if auto.startswith("AutoModel")]
    saved_from = (target for target in classes if target.rpartition(".")[2] in architectures)
    return next(saved_from, classes[0] if classes else None)
