"""A case that writes text, in its worker. Its unit of timing is one whole text."""

import gc
import time
from itertools import pairwise

import torch
from torch import Tensor

from crosspath.paths.writing import Writer
from crosspath.worker.loaded import LoadedCase


class Writing(LoadedCase):
    writer: Writer
    prompt: Tensor
    # For each text whose tokens were waited for, each token's milliseconds.
    streams: list[list[float]]

    @property
    def new_tokens(self) -> int:
        assert self.case.recipe.decoding
        return self.case.recipe.decoding.new_tokens

    def time_text(self, prompt: Tensor, streaming: bool) -> list[float]:
        """Milliseconds for each token if they are streamed, and otherwise for the whole."""
        self.writer.start(prompt)
        if self.target.on_gpu:
            torch.accelerator.synchronize()
        gc.disable()
        try:
            moments = [time.perf_counter()]

            def mark() -> None:
                moments.append(time.perf_counter())

            self.writer.write(self.new_tokens, mark if streaming else None)
            if not streaming:
                mark()
        finally:
            gc.enable()
        return [1000 * (after - before) for before, after in pairwise(moments)]

    def time_calls(self, seconds: float, step: int | None) -> list[float]:
        # On the CPU a step returns when it is done, so waiting for each costs nothing.
        streaming, compiles = not self.target.on_gpu, self.compiled.compiles()
        times = self.time_text(self.prompt, streaming)
        if self.compiled.compiles() > compiles:
            return []
        self.streams += [times] * streaming
        return [sum(times)]
