"""Swaps the parts that `crosspath tune` verified into your module or pipeline.

import runpy
runpy.run_path("THIS_FOLDER/apply.py")["apply"](model)

It needs torch, NumPy, and what each part's loader.py names. It reads pickles, so use only a folder
that you trust.
"""

import json
import pickle
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosspath.paths.standalone.cores import with_the_cores
from crosspath.paths.standalone.swap import (
    LOG,
    Flat,
    Outside,
    Plan,
    Route,
    add_route,
    fingerprint,
    is_swap,
    own_part,
    random_state_kept,
    warm_up,
)

HERE = Path(__file__).absolute().parent


def apply(model: Any) -> dict[str, Any]:
    """Changes `model` in place. Each result counts its `swapped_calls` and its `original_calls`."""
    parts = json.loads((HERE / "manifest.json").read_text(encoding="utf-8"))["parts"]
    if not parts:
        LOG.warning("nothing is swapped: no part of this program has a winner")
        return {}
    found = [(part, module) for part in parts if (module := find(model, part)) is not None]
    if not found:
        names = ", ".join(f"{part['name']} ({part['kind']})" for part in parts)
        raise ValueError(f"this {type(model).__name__} holds none of the tuned parts: {names}")
    weights = {id(module): fingerprint(module) for _, module in found}
    fitting = [(part, module) for part, module in found if part["weights"] == weights[id(module)]]
    for part, module in found:
        if all(module is not other for _, other in fitting):
            raise ValueError(f"{part['name']} has other weights than were tuned; tune it again")
    for part, module in fitting:
        if "forward" in vars(module) and not is_swap(module.forward):
            raise ValueError(f"the forward of {part['name']} has been replaced already")
    for part, module in [pair for pair in fitting if not is_swap(pair[1].forward)]:
        swap_in(module, part["label"])
    return {part["name"]: module.forward for part, module in fitting}


def find(model: Any, part: dict[str, Any]) -> torch.nn.Module | None:
    """`model` may be anything on the way to the part."""
    for start in range(len(part["path"]) + 1):
        found = model
        for name in part["path"][start:]:
            found = getattr(found, name, None)
        if isinstance(found, torch.nn.Module) and type(found).__name__ == part["kind"]:
            return found
    return None


def swap_in(module: torch.nn.Module, label: str) -> Route:
    folder, plan = HERE / label, pickle.loads((HERE / f"{label}.pkl").read_bytes())
    manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
    loader = runpy.run_path(str(folder / "loader.py"))
    with np.load(folder / "samples.npz") as arrays:
        calls = [
            [
                torch.tensor(arrays[f"{index}.{port['name']}"], dtype=getattr(torch, port["dtype"]))
                for port in manifest["inputs"]
            ]
            for index in range(len(manifest["samples"]))
        ]
    calls = [[x.to(on) for x, on in zip(call, plan["devices"], strict=True)] for call in calls]
    with random_state_kept(plan):
        if manifest["kind"] == "torch":
            fast = loader["load"](own_part(module, plan))
        else:
            fast = on_tensors(loader, manifest, plan)
        warm_up(fast, plan, calls)
    return add_route(module, plan, fast)


def on_tensors(loader: dict[str, Any], manifest: dict[str, Any], plan: Plan) -> Flat:
    model, ports = loader["load"](), manifest["inputs"]
    takes_tensors = loader.get("torch") is torch

    def as_input(tensor: Tensor, port: dict[str, Any]) -> Any:
        if takes_tensors:
            return tensor
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type
            return loader["from_numpy"](tensor.float().cpu().numpy(), port["dtype"])
        return tensor.cpu().numpy()

    def as_tensor(value: Any, port: dict[str, Any]) -> Tensor:
        tensor = value if takes_tensors else torch.from_numpy(loader["to_numpy"](value))
        return tensor.to(plan["device"], getattr(torch, port["dtype"]))

    def fast(*tensors: Tensor) -> Sequence[Tensor]:
        try:
            made = model(*map(as_input, tensors, ports))
        except (ValueError, IndexError) as error:
            raise Outside(error) from error
        for tensor, port in zip(tensors, ports, strict=True):
            if (update := manifest["updates"].get(port["name"])) and made[update] is not tensor:
                tensor.copy_(as_tensor(made[update], port))
        return [as_tensor(made[port["name"]], port) for port in manifest["outputs"]]

    return fast if takes_tensors or plan["device"] != "cpu" else with_the_cores(fast)
