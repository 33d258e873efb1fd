"""What each call of a model should give, as the builder saves it for the other workers."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import torch
from torch import Tensor

from crosspath.base.notices import Notice, notice
from crosspath.models.workload.workload import Effects
from crosspath.verify.judge import Expected, overflows


@dataclass
class Reference:
    name: str
    effects: Effects
    calls: list[Expected]
    _: KW_ONLY
    # The half type to which it autocasts, by --autocast or in its own code.
    autocast: str | None = None
    # Whether a result depends on what it draws from the process's random generators.
    draws_random: bool = False

    def expected(self, call: int) -> Expected:
        """A model without state has one entry, which stands for every call."""
        return self.calls[min(call, len(self.calls)) - 1]

    def notices(self) -> list[Notice]:
        """What each row should say about the model, and about how far it can be checked."""
        other = [] if self.name == "float64" else [notice("other-reference", name=self.name)]
        return [*other, *_on_effects(self.effects), *_on_outputs(self.calls[0])]

    def save(self, file: Path) -> None:
        torch.save(self, file)

    @staticmethod
    def load(file: Path) -> "Reference":
        return torch.load(file, weights_only=False, mmap=True)


def _on_effects(effects: Effects) -> Iterator[Notice]:
    if state := [f"self.{slot}" for slot in effects.state + effects.python_state]:
        yield notice("keeps-state", state=state)
    if effects.inputs:
        yield notice("changes-inputs")
    if effects.objects:
        yield notice("changes-objects", names=list(effects.objects))


def _on_outputs(call: Expected) -> Iterator[Notice]:
    if call.raises:
        yield notice("eager-raises", error=call.raises)
    if overflowed := overflows(call):
        yield notice("eager-overflows", output=overflowed[0])
        return
    values = {name: value for name, value in call.eager.items() if isinstance(value, Tensor)}
    reshaped = [n for n, v in values.items() if v.shape != getattr(call.truth.get(n), "shape", 0)]
    if reshaped and not call.random.issuperset(reshaped):
        yield notice("shape-by-rounding", output=reshaped[0])
    if values and not any(value.numel() for value in values.values()):
        yield notice("empty-outputs")
    floats = [v for v in values.values() if v.is_floating_point() and v.element_size() > 1]
    tests = {"NaN": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    if found := [name for name, test in tests.items() if any(test(v).any() for v in floats)]:
        yield notice("eager-not-finite", values=" and ".join(found))
