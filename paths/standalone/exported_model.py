"""What the loaders of the stand-alone kinds share."""

import hashlib
import json
import math
import threading
from pathlib import Path
from typing import Any

FUNCTIONS = {"math": math, "min": min, "max": max, "abs": abs, "round": round, "float": float}


def as_baked_in(value: Any) -> Any:
    """The manifest has text by its digest, since it can be a prompt."""
    if not isinstance(value, str):
        return value
    return f"str#{hashlib.sha256(ascii(value).encode()).hexdigest()[:8]}"


class ExportedModel:
    """Takes only what the graph was verified for, and so gives eager's answer or raises."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        self.settings, limits = self.manifest["settings"], self.manifest["limits"]
        self.inputs = {port["name"]: port for port in self.manifest["inputs"]}
        self.size_limits = {text: compile(text, "manifest", "eval") for text in limits["sizes"]}
        self.value_limits = limits["values"]
        # The graph's results, up to the new values of what it changes.
        self.outputs = [port["name"] for port in self.manifest["outputs"]]
        self.outputs += [self.manifest["flags"]] if self.value_limits else []
        self.state: dict[str, Any] = {}
        self.is_spoilt, self.lock = False, threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        given = self.by_name(args, kwargs)
        self.check_sizes(given)
        if not self.state:
            return self.checked_run(given)
        with self.lock:
            if self.is_spoilt:
                raise RuntimeError("an earlier call failed and left the state wrong; call reset()")
            self.is_spoilt = True
            outputs = self.checked_run(given)
            self.is_spoilt = False
        return outputs

    def reset(self) -> None:
        """Back to the state before the first call."""
        with self.lock:
            self.load_state()
            self.is_spoilt = False

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        positional = self.manifest["positional"]
        if len(args) > len(positional) or not kwargs.keys().isdisjoint(positional[: len(args)]):
            raise TypeError(f"by position it takes only ({', '.join(positional)}), each once")
        given = dict(zip(positional, args, strict=False), **kwargs)
        for name, value in self.manifest["baked_in"].items():
            if name in given and as_baked_in(given.pop(name)) != value:
                raise ValueError(f"the graph has no input {name}: export baked in its value")
        if given.keys() != self.inputs.keys():
            raise TypeError(f"the inputs are {', '.join(self.inputs)}, not {', '.join(given)}")
        return {name: self.as_input(name, given[name]) for name in self.inputs}

    def check_sizes(self, given: dict[str, Any]) -> None:
        for name, array in given.items():
            dtype, shape = self.inputs[name]["dtype"], self.inputs[name]["shape"]
            own = str(array.dtype).removeprefix("torch.")
            sizes = zip(shape, array.shape, strict=False)
            if (own, array.ndim) != (dtype, len(shape)) or any(
                n not in (None, m) for n, m in sizes
            ):
                raise ValueError(f"{name} must be {dtype}{shape}, not {own}{list(array.shape)}")
        for text, condition in self.size_limits.items():
            if not eval(condition, {"__builtins__": FUNCTIONS}, given):
                shapes = ", ".join(f"{name} is {list(x.shape)}" for name, x in given.items())
                raise ValueError(f"the graph holds only if {text}, and {shapes}")

    def checked_run(self, given: dict[str, Any]) -> dict[str, Any]:
        outputs = self.run(given)
        flags = outputs.pop(self.manifest["flags"]).tolist() if self.value_limits else []
        for limit, is_broken in zip(self.value_limits, flags, strict=True):
            if is_broken:
                raise IndexError(f"the model needs that {limit}")
        return outputs

    def as_input(self, name: str, value: Any) -> Any:
        raise NotImplementedError

    def load_state(self) -> None:
        raise NotImplementedError

    def run(self, given: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError
