"""Writing a text with a compiled decode step. A decoder only calls and waits; it has no clock."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from crosspath.base.errors import NotMeasured
from crosspath.models.generation import PAD
from crosspath.models.workload.prompts import continuing
from crosspath.paths.contract import Compiled, Inputs


class Decoder(ABC):
    @abstractmethod
    def start(self, prompt: Tensor) -> None:
        """Empties the cache and moves the prompt to the device, off the clock."""

    @abstractmethod
    def write(self, count: int, on_token: Callable[[], None] | None = None) -> None:
        """With `on_token`, each token is waited for. Without, only the last need be."""

    @abstractmethod
    def written(self) -> Tensor:
        """[batch, count] tokens, on the CPU."""

    @abstractmethod
    def teacher_forced_logits(self, tokens: Tensor) -> Iterator[Tensor]:
        """The logits of each step, when the text is made to be `tokens`."""


class StepDecoder(Decoder):
    def __init__(self, compiled: Compiled, encode: Callable[[], Sequence[Tensor]] | None) -> None:
        """`encode` gives an encoder-decoder's memory, on the clock."""
        self._compiled, self._encode = compiled, encode

    def start(self, prompt: Tensor) -> None:
        self._compiled.reset()
        self._prompt = prompt
        if not self._encode:
            self._bind(())

    def _bind(self, memory: Sequence[Tensor]) -> None:
        self._memory = memory
        self._prefill = self._compiled.bind(Inputs((self._prompt, *memory)))
        self.step = self._compiled.bind(continuing(self._prompt, *memory))

    def write(self, count: int, on_token: Callable[[], None] | None = None) -> None:
        self._count, call = count, self._compiled.call
        if self._encode:
            self._bind(self._encode())
        with contextlib.ExitStack() as waiting:
            if on_token is None:
                with contextlib.suppress(NotMeasured):  # then each call waits for itself
                    waiting.enter_context(self._compiled.pipelined())
            for index in range(count):
                self._last = call(self.step if index else self._prefill)
                if on_token:
                    on_token()

    def written(self) -> Tensor:
        text = self._compiled.read(self._last)["self.text"]
        assert isinstance(text, Tensor)
        lengths = (self._prompt != PAD).sum(1, keepdim=True).cpu()
        return text.gather(1, lengths + lengths.new_tensor(range(self._count)))

    def teacher_forced_logits(self, tokens: Tensor) -> Iterator[Tensor]:
        if self._encode:
            self._bind(self._encode())
        compiled, bound = self._compiled, self._prefill
        for column in tokens.to(self._prompt.device).split(1, 1):
            logits = compiled.read(compiled.call(bound))["output"]
            assert isinstance(logits, Tensor)
            yield logits
            bound = compiled.bind(Inputs((column.reshape(-1).clone().view(-1, 1), *self._memory)))
