"""Where in the model an op comes from, while it runs."""

from torch import nn

from crosspath.base.frames import calling_site
from crosspath.capture.internals.names import latest_step, running_step
from crosspath.capture.sites import RunningModule


class OpSites:
    """The line and module of the op that is running. A backward op has its forward op's."""

    def __init__(self, root: nn.Module) -> None:
        self.running_module = RunningModule(root)
        self._forward: dict[int | None, tuple[tuple[str, int] | None, str]] = {}

    def note(self) -> None:
        """For every op, views too, before it runs."""
        if (step := latest_step()) not in self._forward:
            self._forward[step] = calling_site(), self.running_module()

    def here(self) -> tuple[tuple[str, int] | None, str]:
        return self._forward.get(running_step()) or (calling_site(), self.running_module())
