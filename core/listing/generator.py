"""The worker behind `--target`: Inductor's kernels for a chip, generated and never run."""

import contextlib
import re

import torch

from crosspath.capture.compile_options import CompileOptions
from crosspath.capture.kernels import absent_gpu
from crosspath.capture.kernels.assumed_attention import AssumedAttention
from crosspath.capture.kernels.chips import CHIPS, Chip
from crosspath.capture.kernels.drafts import Findings
from crosspath.capture.kernels.inductor_notes import Noting
from crosspath.capture.kernels.triton_binaries import Assemblies
from crosspath.capture.kernels.wrappers import Wrapper
from crosspath.capture.tracing import Tracing
from crosspath.errors import CrosspathError, raised_at
from crosspath.listing.fake_data import empty_on
from crosspath.measure import precision
from crosspath.measure.builder import describe_model
from crosspath.measure.plans import Model
from crosspath.models.workload.making import Maker
from crosspath.models.workload.recipe import Recipe
from crosspath.paths.contract import Target
from crosspath.records import RunResult
from crosspath.settings import Settings
from crosspath.workers.messages import StageListener, Unsupported

_NEEDS_GPU = re.compile(r"autotune|tuning|benchmark|cudagraph|freezing")
_GPU = torch.device("cuda", 0)


class Generator:
    def __init__(self, enter: StageListener, recipe: Recipe, settings: Settings) -> None:
        self._enter, self._recipe, self._settings = enter, recipe, settings

    def build(self) -> Model:
        settings = self._settings
        options = CompileOptions(settings.compile_options).inductor
        if timed := [key for key, value in options.items() if value and _NEEDS_GPU.search(key)]:
            raise CrosspathError(
                f"the compile option {timed[0]} needs a GPU, which --target does without.",
                "Leave one of them out.",
            )
        maker = Maker(self._recipe, settings.seed)
        self._workload = maker.make(from_snapshot_of=1 << 60)
        self._model = describe_model(maker, self._workload, settings)
        return self._model

    def generate(self, row: RunResult, stages: bool) -> RunResult:
        self._enter("compile")
        if not torch.version.cuda:
            raise Unsupported(
                "this torch was built without CUDA, which Inductor needs even to generate code; "
                "install the default Linux wheel, which works with no GPU"
            )
        chip, wrappers = CHIPS[row.device], list[Wrapper]()
        attention, findings = AssumedAttention(chip), Findings()
        with absent_gpu.pretending(chip, lambda source: wrappers.append(Wrapper(source))):
            with attention.in_force():
                self._trace(row)
            for number, wrapper in enumerate(wrappers, 1):
                findings.drafts += wrapper.all_drafts()
                wrapper.add_to(findings, number)
            with contextlib.closing(Assemblies(findings, stages)) as assemblies:
                for draft in (d for d in findings.drafts if d.kernel.language == "triton"):
                    name, source = draft.kernel.name, draft.code["source"]
                    assemblies.add(draft, absent_gpu.assembler(name, source, chip))
        vars(row).update(vars(findings.listing()), status="ok", reason=None)
        row.notes += _assumptions(chip, list(attention.chosen))
        row.kernel_count, row.kernel_unit = len(findings.drafts), "calls"
        return row

    def _trace(self, row: RunResult) -> None:
        settings, workload, dtype = self._settings, self._workload, self._model.dtype
        precision.configure_torch("cpu", dtype)
        options = CompileOptions(settings.compile_options)
        stored = precision.storage_dtype(settings.dtype, settings.autocast)
        with absent_gpu.fake_tensors(), options.applied(), Tracing() as tracing, Noting():
            empty_on(workload, stored, _GPU)
            compiled = options.compile(workload.module, absent_gpu.backend(options.inductor))
            try:
                mixed = Target(_GPU, dtype, settings.autocast).mixed_precision()
                with mixed, torch.set_grad_enabled(workload.train):
                    compiled(*workload.inputs.args, **workload.inputs.kwargs)
            except absent_gpu.NEEDS_VALUES as error:
                row.warnings.append(
                    f"the list stops at {_stopping_place(error, tracing)}, which needs a "
                    "tensor's values; with no GPU there are none"
                )
        row.graphs, row.breaks = tracing.graphs, tracing.breaks()
        if not tracing.graphs:
            raise Unsupported(tracing.why_nothing_compiled())
        if row.breaks:
            row.warnings.append("ops that its graph breaks leave to eager are not listed")


def _stopping_place(error: Exception, tracing: Tracing) -> str | None:
    """Newer Dynamo blames the line of the `def`, so the next graph break is taken instead."""
    raised = raised_at(error)
    file, _, line = (raised or ":0").rpartition(":")
    later = (b for b in tracing.breaks() if b.file == file and b.line >= int(line))
    return next((f"{found.file}:{found.line}" for found in later), raised)


def _assumptions(chip: Chip, attention: list[str]) -> list[str]:
    notes = [f"generated for {chip.name} as on an {chip.example}, and not run"]
    if chip.is_amd:
        notes.append(
            f"the source was generated for sm_{chip.generated_as} and only assembled for "
            f"{chip.name}; a ROCm build of torch may choose other kernels and libraries"
        )
    if attention:
        notes.append(f"assumed: attention is torch's {' and '.join(attention)} op")
    notes.append("assumed: the first block sizes that Inductor would time, and no padded products")
    return notes
