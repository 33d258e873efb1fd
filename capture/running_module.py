"""Which of a model's modules is running now, found without a hook that a compiler would trace."""

import sys
import traceback

from torch import nn


class RunningModule:
    def __init__(self, root: nn.Module) -> None:
        self._names = {id(module): name for name, module in root.named_modules()}

    def __call__(self) -> str:
        """The innermost one's name. The model itself is ""."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        running = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "_call_impl")
        return next((self._names[id(m)] for m in running if id(m) in self._names), "")
