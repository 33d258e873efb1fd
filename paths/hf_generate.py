"""What users have today: transformers' own `generate`, as it comes and with its static cache."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.notices import notice
from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.paths import toolchain
from crosspath.paths.contract import (
    Compiled,
    Facts,
    Inputs,
    KernelCount,
    KernelListing,
    Outcome,
    Target,
    Unsupported,
    Workload,
)
from crosspath.paths.decoding import Decoder
from crosspath.paths.dynamo import Dynamo

CAPABILITIES = {"compiler": "transformers", "only_generates": True, "generates_on": ("cpu", "cuda")}
VARIANTS = {
    "transformers": {"summary": "model.generate() as it comes", "compile_effort": 0},
    "transformers:static": {
        "summary": "with its static cache and torch.compile",
        "compile_effort": 4,
    },
}


class HFGenerate(Dynamo, Decoder):
    def __init__(self, workload: Workload, target: Target) -> None:
        step: Any = workload.module
        self.in_force.enter_context(step.as_it_came())
        self._model, self._is_static = step.model, target.variant == "static"
        # Greedy, and for as many tokens as the other rows, whatever the checkpoint asks for.
        self._model.generation_config = type(self._model.generation_config)(pad_token_id=0)
        if self._is_static and not target.on_gpu:  # on a GPU, `generate` compiles by itself
            toolchain.guard_kept_graphs()
            self._model.forward = torch.compile(self._model.forward)
        super().__init__(workload, target, CompileOptions(), self._model)

    def start(self, prompt: Tensor) -> None:
        self._prompt = prompt

    def write(self, count: int, on_token: Callable[[], None] | None = None) -> None:
        def put(tokens: Tensor) -> None:
            if on_token and tokens.ndim == 1:  # the prompt comes first, with two axes
                on_token()

        streamer = SimpleNamespace(put=put, end=lambda: None) if on_token else None
        self._count, self._text = count, self._generate(count, streamer=streamer)
        if self.target.on_gpu:
            torch.accelerator.synchronize()

    def written(self) -> Tensor:
        return self._text[:, -self._count :].cpu()

    def teacher_forced_logits(self, tokens: Tensor) -> Iterator[Tensor]:
        columns = iter(tokens.to(self._prompt.device).split(1, 1))

        def force(_: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).scatter(1, next(columns), 1.0)

        raw = {"output_logits": True, "return_dict_in_generate": True}
        return (
            step.cpu()
            for step in self._generate(tokens.shape[1], logits_processor=[force], **raw).logits
        )

    def call(self, bound: Inputs) -> tuple[Any, Inputs]:
        self.write(self._count)
        return None, bound

    def read(self, raw: Any) -> Outcome:
        return {"output": self.written()}

    def facts(self) -> Facts:
        if not self._is_static:
            return Facts(notices=[notice("cache-grows")])
        if not self.compiles():
            return Facts(notices=[notice("nothing-compiled")], took_effect=False)
        return Facts(graphs=self.tracing.graphs, breaks=self.tracing.breaks())

    def as_module(self) -> nn.Module:
        return Compiled.as_module(self)

    def count_kernels(self, bound: Inputs) -> KernelCount:
        return Compiled.count_kernels(self, bound)

    def kernels(self, bound: Inputs, stages: bool) -> KernelListing:
        return Compiled.kernels(self, bound, stages)

    def _generate(self, count: int, **more: Any) -> Any:
        if self._is_static:
            more["cache_implementation"] = "static"
        step: Any = self.workload.module
        with self.target.mixed_precision():
            return step.own_generate(self._prompt, max_new_tokens=count, **more)


def prepare(workload: Workload, target: Target) -> Compiled:
    if not hasattr(workload.module, "as_it_came"):
        raise Unsupported("only a transformers model has a generate() of its own")
    target.enter("compile" if target.variant else "run")
    return HFGenerate(workload, target)
