"""Runs a spec."""

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy
import torch
from torch import Tensor, nn

from crosspath.base.errors import CrosspathError, describe, first_line
from crosspath.base.notices import Notice, notice
from crosspath.base.secrets import learn_settings
from crosspath.capture.internals.names import loaded_dynamo_config
from crosspath.models.workload import captured, own_inputs, user_code
from crosspath.models.workload.function import Function, free_inputs
from crosspath.models.workload.prompts import Prompts
from crosspath.models.workload.resizing import at_sizes
from crosspath.models.workload.submodules import narrowed
from crosspath.models.workload.training import mark_inputs, start_training
from crosspath.models.workload.vision import VisionModel
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.records.case import ModelSpec

if TYPE_CHECKING:
    from crosspath.models.workload.huggingface import HuggingFaceModel


# Ops on the meta device import much of the compiler stack, which takes about this much memory.
_WORTH_META_BYTES = 150 * 10**6


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


class ModelLoader:
    """Makes a spec's module and inputs. What the user's code raises is bad input."""

    def __init__(self, spec: ModelSpec, seed: int) -> None:
        self.spec, self.seed = spec, seed
        self.params = spec.params
        learn_settings(spec.params)
        self._source: Any = None
        self._is_function = False
        self._hf: HuggingFaceModel | None = None
        # What a row should say about where the last workload's weights and inputs came from.
        self.notices: list[Notice] = []
        sys.path[:] = dict.fromkeys([*spec.import_path, *sys.path])
        seed_everything(seed)
        if spec.kind in ("block", "file", "module"):
            with self._blamed_on("importing it"):
                self._source = user_code.import_source(spec)
            function = user_code.find_function(self._source, spec)
            self.params = user_code.accepted_params(function, spec)

    def make(
        self,
        device: str = "cpu",
        from_snapshot_of: int | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Workload:
        """If a snapshot of that many bytes is to fill it, a large one of ours is built empty."""
        spec = self.spec
        seed_everything(self.seed)
        on_meta = (from_snapshot_of or 0) > _WORTH_META_BYTES and spec.kind in ("block", "hf")
        given = own_inputs.read(spec.inputs_file) if spec.inputs_file else {}
        if on_meta:
            given = {name: tensor.to("meta") for name, tensor in given.items()}
        self.notices = []
        if spec.decoding:  # before any weight is fetched
            self.prompts = self._prompts(overrides or {}, from_snapshot_of is not None)
        with torch.device("meta") if on_meta else contextlib.nullcontext():
            if spec.kind == "live":
                workload = self._unpickle()
            elif spec.kind == "captured":
                module, settings, inputs = captured.load_model(spec)
                self._as_captured, sizes = inputs, {**self.params, **(overrides or {})}
                workload = Workload(module, self.inputs_for(sizes) if sizes else inputs)
                _follow(settings)
            elif spec.kind == "pt2":
                workload = _load_exported(spec, device)
            elif spec.kind == "hf":
                workload = self._load_hf(overrides or {}, from_snapshot_of is None, given)
            elif spec.is_from_library:
                workload = self._load_vision(overrides or {}, from_snapshot_of is None)
            else:
                workload = Workload(*self.build(overrides or {}))
            if spec.decoding:
                self.notices += self.prompts.notices()
                return self.prompts.workload(workload.module, with_values=from_snapshot_of is None)
        if isinstance(workload.module, Function):
            self._is_function = True
            with self._blamed_on("its first step"):
                workload.module.start(workload.inputs)
        if given:
            self.notices.append(own_inputs.install(workload, given, spec))
        workload.tokens = self._count_tokens(workload.inputs)
        if spec.submodule:
            with self._blamed_on("its forward pass"):
                workload = narrowed(workload, spec.submodule, from_snapshot_of is None)
            self.notices.append(notice("submodule", name=spec.submodule))
        workload.train = spec.train
        # Nobody can edit a library's model, and with dropout not every path could be checked.
        if spec.train and start_training(workload.module, spec.is_from_library):
            self.notices.append(notice("dropout-off"))
        mark_inputs(workload.module, workload.inputs.tensors() if spec.train else [])
        return workload

    @property
    def is_serving_block(self) -> bool:
        return self.spec.kind == "block" and hasattr(self._source, "TOKEN_AXES")

    def open_config(self, prefer_cached: bool = False) -> None:
        """Reads an `hf:` model's config, and narrows the spec to the keys that it can take."""
        if self.spec.kind != "hf" or self._hf is not None:
            return
        from crosspath.models.workload.huggingface import HuggingFaceModel

        with self._blamed_on("reading its config"):
            self._hf = HuggingFaceModel(self.spec, prefer_cached)
        refused, spec = self._hf.refused_keys, self.spec
        self._hf.require_keys(self.params.keys() - spec.optional)
        self.params = {key: value for key, value in self.params.items() if key not in refused}
        sizes = {key: value for key, value in (spec.sizes or {}).items() if key not in refused}
        self.spec = replace(spec, params=self.params, sizes=sizes)

    def build(self, overrides: Mapping[str, Any]) -> tuple[nn.Module, Inputs]:
        function: Callable[..., Any] = getattr(self._source, self.spec.function)
        params = {**self.params, **overrides}
        user_code.require_params(function, replace(self.spec, params=params))
        with self._blamed_on(f"{self.spec.function}()"):
            built = function(**self._sizes(overrides))
        return user_code.unpack_built(built, self.spec)

    def inputs_for(self, overrides: Mapping[str, Any]) -> Inputs:
        """Inputs for a library's model, or a capture, that has been made."""
        seed_everything(self.seed)
        if self.spec.kind == "captured":
            return at_sizes(self._as_captured, self._sizes(overrides), self.spec.name)
        if self._hf is None:
            return VisionModel(self.spec).inputs(self._sizes(overrides))
        self._hf.require_keys(overrides)
        return self._hf.inputs({**self.params, **overrides})

    def listed_calls(self) -> list[Inputs]:
        """What the `calls()` beside the user's function returns, if there is one."""
        if self.spec.submodule:
            return []
        if self.spec.kind == "captured":
            return captured.load_calls(self.spec)
        calls = getattr(self._source, "calls", None)
        if not callable(calls):
            return []
        with self._blamed_on("calls()"):
            listed = user_code.unpack_calls(calls(), self.spec.name)
        return [*map(free_inputs, listed)] if self._is_function else listed

    def declared_sharding(self, module: nn.Module) -> Any:
        """What the `sharding()` beside the user's function returns, if there is one."""
        sharding = getattr(self._source, "sharding", None)
        with self._blamed_on("sharding(module)"):
            return sharding(module) if callable(sharding) else None

    def _sizes(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {**(self.spec.sizes or {}), **self.params, **overrides}

    def _prompts(self, overrides: Mapping[str, Any], prefer_cached: bool) -> Prompts:
        self.open_config(prefer_cached)
        config = self._hf.as_a_decoder() if self._hf else None
        return Prompts(self.spec, self._sizes(overrides), config, self.seed)

    def _load_hf(
        self, overrides: Mapping[str, Any], with_weights: bool, given: Mapping[str, Tensor]
    ) -> Workload:
        # Only the worker that fetches the weights asks the hub; the others find its download.
        self.open_config(prefer_cached=not with_weights)
        assert self._hf
        # Inputs come first, so that bad ones are refused before a download.
        inputs = self._hf.inputs_beside(given) if given else self.inputs_for(overrides)
        with self._blamed_on("loading it"):
            module, self.notices = self._hf.load(self._sizes(overrides).get("layers"), with_weights)
        return Workload(module, inputs)

    def _load_vision(self, overrides: Mapping[str, Any], with_weights: bool) -> Workload:
        with self._blamed_on("loading it"):
            inputs, model = self.inputs_for(overrides), VisionModel(self.spec)
            module, self.notices = model.load(self._sizes(overrides), with_weights)
        return Workload(module, inputs)

    def _count_tokens(self, inputs: Inputs) -> int | None:
        if self.is_serving_block:
            shape = inputs.args[0].shape
            return math.prod(n for axis, n in enumerate(shape) if axis in self._source.TOKEN_AXES)
        return self._hf.count_tokens(inputs) if self._hf else None

    def _unpickle(self) -> Workload:
        try:
            with Path(self.spec.source).open("rb") as file:
                workload, dynamo_settings = cloudpickle.load(file)
        except Exception as error:
            raise CrosspathError(
                f"{self.spec.name} could not be rebuilt in a worker process: {describe(error)}",
                "Put a build() function in a file, and pass that file to crosspath.run.",
            ) from error
        _follow(dynamo_settings)
        return workload

    @contextlib.contextmanager
    def _blamed_on(self, action: str) -> Iterator[None]:
        try:
            yield
        except CrosspathError:
            raise
        except (Exception, SystemExit) as error:
            if self.spec.kind == "block" and isinstance(error, ValueError):
                raise CrosspathError(f"{self.spec.name}: {error}.") from error
            raise CrosspathError(
                f"{self.spec.name}: {action} raised {describe(error)}",
                "Fix that and run again; --traceback shows the whole stack.",
            ) from error


def _follow(dynamo_settings: Mapping[str, Any]) -> None:
    if config := loaded_dynamo_config():
        for name, value in config.get_config_copy().items():
            if dynamo_settings.get(name, value) != value:
                setattr(config, name, dynamo_settings[name])


def _load_exported(spec: ModelSpec, device: str) -> Workload:
    from torch.export.passes import move_to_device_pass

    try:
        program = torch.export.load(spec.source)
    except Exception as error:
        raise CrosspathError(
            f"{spec.name} could not be read as an exported program: {first_line(error)}",
            f"Write it with torch.export.save, under torch {torch.__version__}.",
        ) from error
    if program.example_inputs is None:
        raise CrosspathError(
            f"{spec.name} holds no example inputs.",
            "Load it in a FILE.py whose build() returns (program.module(), args).",
        )
    args, kwargs = program.example_inputs
    module = move_to_device_pass(program, device).module()
    for child in module.modules():
        child.training = False  # the mode was fixed at export, and this flag no longer tells it
    return Workload(module, Inputs(tuple(args), dict(kwargs or {})))
