"""What each step of a text should give: the model's own forward pass on it, with no cache."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from crosspath.base.errors import CrosspathError, describe
from crosspath.base.notices import Notice, notice
from crosspath.models.workload import snapshot
from crosspath.models.workload.loader import ModelLoader
from crosspath.models.workload.prompts import continuing
from crosspath.models.workload.workload import Effects, Workload
from crosspath.paths.contract import Target
from crosspath.records.case import ModelSpec
from crosspath.runtime import machine
from crosspath.verify.judge import Expected, Tolerance, judge
from crosspath.verify.oracle import in_the_widest_dtype
from crosspath.verify.reference import Reference

LOGITS = "logits"
# Eager's step this far from the model's own pass is no rounding: the step is not that model.
_ANOTHER_MODEL = 0.05


@dataclass
class TextReference(Reference):
    """`calls` has an entry for each new token."""

    # Eager's greedy text, as [batch, tokens].
    tokens: Tensor
    # For each further length of prompt, its first logits.
    at_lengths: dict[int, Expected]

    def notices(self) -> list[Notice]:
        return [] if self.name == "float64" else [notice("other-reference", name=self.name)]


def text_reference(
    loader: ModelLoader, workload: Workload, file: Path, target: Target
) -> TextReference:
    spec, prompts = loader.spec, loader.prompts
    assert spec.decoding
    step: Any = workload.module
    count, lengths = spec.decoding.new_tokens, spec.decoding.lengths
    snapshot.load_snapshot(workload, file, str(target.device))
    with target.mixed_precision():
        calls = [workload.inputs, *[continuing(workload.inputs.args[0])] * (count - 1)]
        memory = step.memory()
        stepped = [step(*call.args, *memory).cpu() for call in calls]
    tokens = torch.stack([logits.argmax(-1) for logits in stepped], 1)

    def plain() -> list[Tensor]:
        """Each step's logits, and then each further length's."""
        texts = (row + new[:-1] for row, new in zip(prompts.rows, tokens.tolist(), strict=True))
        rows = [
            step.plain_logits(torch.tensor([text], device=target.device), count, row)
            for row, text in enumerate(texts)
        ]
        more = (
            step.plain_logits(torch.tensor(prompts.random(n), device=target.device), 1)
            for n in lengths
        )
        return [
            each.to("cpu", copy=True)
            for each in (*torch.cat(rows).unbind(1), *(m[:, 0] for m in more))
        ]

    def run_in(dtype: torch.dtype) -> list[Tensor] | str:
        try:
            _upcast(workload, dtype, target)
            return plain()
        except (MemoryError, RuntimeError) as error:
            snapshot.load_snapshot(workload, file, str(target.device))
            return describe(error)

    with target.mixed_precision():
        eager = plain()
    name, _, truth = in_the_widest_dtype(run_in, eager, target.dtype)
    expected = [Expected({LOGITS: e}, {LOGITS: t}) for e, t in zip(eager, truth, strict=True)]
    _keep_the_scale(expected[:count], truth[:count])
    _refuse_another_model(spec, stepped, expected, target)
    changing = (
        n for n, _ in step.named_buffers() if n.endswith((".keys", ".values")) or "." not in n
    )
    effects = Effects(state=tuple(sorted(changing)), accumulates=True)
    return TextReference(
        name,
        effects,
        expected[:count],
        tokens,
        dict(zip(lengths, expected[count:], strict=True)),
    )


def _keep_the_scale(steps: list[Expected], logits: list[Tensor]) -> None:
    """Where a step's logits cancel to near zero, their rounding errors stay as large as ever."""
    sizes = [float(each.double().square().mean().sqrt()) for each in logits]
    usual = median(sizes)
    for step, size in zip(steps, sizes, strict=True):
        if size < usual / 2:
            step.scales[LOGITS] = usual


def _upcast(workload: Workload, dtype: torch.dtype, target: Target) -> None:
    gpu = torch.get_device_module(target.device)
    free = gpu.mem_get_info()[0] if target.on_gpu else machine.available_memory()
    if snapshot.data_bytes(workload, dtype) > free:
        raise MemoryError("the upcast weights do not fit in memory")
    snapshot.cast(workload, dtype)


def _refuse_another_model(
    spec: ModelSpec, stepped: list[Tensor], expected: list[Expected], target: Target
) -> None:
    for number, (logits, answer) in enumerate(zip(stepped, expected, strict=False), 1):
        (check,) = judge({LOGITS: logits}, answer, Tolerance(target.dtype, _ANOTHER_MODEL), number)
        if check.status == "wrong" and check.rms_error:
            raise CrosspathError(
                f"crosspath cannot decode with {spec.name}: over a static cache, its logits at "
                f"token {number} are not those of its own forward pass ({check.reason}).",
                "`crosspath run` takes one forward pass of it.",
            )
