"""Runs a recipe."""

import contextlib
import importlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy
import torch
from torch import nn

from crosspath.errors import CrosspathError, describe, first_line
from crosspath.models.workload import user_code
from crosspath.models.workload.recipe import Recipe
from crosspath.models.workload.workload import Inputs, Workload

# Ops on the meta device import much of the compiler stack, which takes about this much memory.
_WORTH_META_BYTES = 150 * 10**6


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


class Maker:
    """Makes a recipe's module and inputs. What the user's code raises is bad input."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        self.recipe, self.seed = recipe, seed
        self.params = recipe.params
        self._source: Any = None
        self._hf_config: Any = None
        sys.path[:] = dict.fromkeys([*recipe.import_path, *sys.path])
        seed_everything(seed)
        if recipe.kind in ("block", "file", "module"):
            with self._blamed_on("importing it"):
                self._source = user_code.import_source(recipe)
            function = user_code.find_function(self._source, recipe)
            self.params = user_code.accepted_params(function, recipe)

    def make(
        self,
        device: str = "cpu",
        from_snapshot_of: int | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Workload:
        """If a snapshot of that many bytes is to fill it, a large one of ours is built empty."""
        recipe = self.recipe
        seed_everything(self.seed)
        on_meta = (from_snapshot_of or 0) > _WORTH_META_BYTES and recipe.kind in ("block", "hf")
        with torch.device("meta") if on_meta else contextlib.nullcontext():
            if recipe.kind == "live":
                return self._unpickle()
            if recipe.kind == "pt2":
                return _load_exported(recipe, device)
            if recipe.kind == "hf":
                module = _huggingface().load_model(recipe.source, from_snapshot_of is None)
                self._hf_config = module.config
                return Workload(module, self.inputs_for(overrides or {}))
            return Workload(*self.build(overrides or {}))

    def build(self, overrides: Mapping[str, Any]) -> tuple[nn.Module, Inputs]:
        function: Callable[..., Any] = getattr(self._source, self.recipe.function)
        params = {**self.params, **overrides}
        user_code.require_params(function, replace(self.recipe, params=params))
        with self._blamed_on(f"{self.recipe.function}()"):
            built = function(**self._sizes(overrides))
        return user_code.unpack_built(built, self.recipe)

    def inputs_for(self, overrides: Mapping[str, Any]) -> Inputs:
        """Inputs for an `hf:` model that has been made."""
        seed_everything(self.seed)
        return _huggingface().make_inputs(self._hf_config, **self._sizes(overrides))

    def listed_calls(self) -> list[Inputs]:
        """What the `calls()` beside the user's function returns, if there is one."""
        calls = getattr(self._source, "calls", None)
        if not callable(calls):
            return []
        with self._blamed_on("calls()"):
            return user_code.unpack_calls(calls(), self.recipe.name)

    def _sizes(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {**(self.recipe.sizes or {}), **self.params, **overrides}

    def _unpickle(self) -> Workload:
        try:
            with Path(self.recipe.source).open("rb") as file:
                workload, dynamo_settings = cloudpickle.load(file)
        except Exception as error:
            raise CrosspathError(
                f"{self.recipe.name} could not be rebuilt in a worker process: {describe(error)}",
                "Put a build() function in a file, and pass that file to crosspath.run.",
            ) from error
        if dynamo_settings and "torch._dynamo" in sys.modules:
            for name, value in dynamo_settings.items():
                setattr(sys.modules["torch._dynamo.config"], name, value)
        return workload

    @contextlib.contextmanager
    def _blamed_on(self, action: str) -> Iterator[None]:
        try:
            yield
        except CrosspathError:
            raise
        except (Exception, SystemExit) as error:
            if self.recipe.kind == "block" and isinstance(error, ValueError):
                raise CrosspathError(f"{self.recipe.name}: {error}.") from error
            raise CrosspathError(
                f"{self.recipe.name}: {action} raised {describe(error)}",
                "Mend that and run again; --traceback shows the whole stack.",
            ) from error


def _huggingface() -> Any:
    return importlib.import_module("crosspath.models.workload.huggingface")


def _load_exported(recipe: Recipe, device: str) -> Workload:
    from torch.export.passes import move_to_device_pass

    try:
        program = torch.export.load(recipe.source)
    except Exception as error:
        raise CrosspathError(
            f"{recipe.name} could not be read as an exported program: {first_line(error)}",
            f"Write it with torch.export.save, under torch {torch.__version__}.",
        ) from error
    if program.example_inputs is None:
        raise CrosspathError(
            f"{recipe.name} holds no example inputs.",
            "Load it in a FILE.py whose build() returns (program.module(), args).",
        )
    args, kwargs = program.example_inputs
    module = move_to_device_pass(program, device).module()
    for child in module.modules():
        child.training = False  # the mode was fixed at export, and this flag no longer tells it
    return Workload(module, Inputs(tuple(args), dict(kwargs or {})))
