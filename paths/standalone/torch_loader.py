"""Gives your module the settings that were verified. It needs torch, and the model's own code.

from loader import load
fast = load(model)  # on the device and in the dtype that manifest.json names
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from crosspath.paths.standalone.importable import be_importable

# With the same torch and kind of device, this saves most of the compile.
CACHE = Path(__file__).with_name("cache.bin")


def load(model: torch.nn.Module) -> Callable[..., Any]:
    be_importable()
    if CACHE.exists():
        torch.compiler.load_cache_artifacts(CACHE.read_bytes())
    return model
