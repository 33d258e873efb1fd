"""`--target`: Inductor's kernels for a chip, generated and never run."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator

import torch

from crosspath.base.chips import CHIPS, Chip
from crosspath.base.errors import CrosspathError, Unsupported, raised_at
from crosspath.base.notices import Notice, notice
from crosspath.base.records import StageListener
from crosspath.capture.drafts import Findings
from crosspath.capture.internals.assumed_attention import AssumedAttention
from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.capture.internals.inductor_annotations import Annotating
from crosspath.capture.kernels.triton_binaries import Assemblies
from crosspath.capture.tracing import Tracing
from crosspath.capture.wrappers import Wrapper
from crosspath.paths.contract import Target
from crosspath.runtime.requests.offline import Generate, Generated, OpenGenerator
from crosspath.worker import precision
from crosspath.worker.building import Builder
from crosspath.worker.fake_data import empty_on
from crosspath.worker.handlers import handles

_NEEDS_GPU = re.compile(r"autotune|tuning|benchmark|cudagraph|freezing")
_GPU = torch.device("cuda", 0)


@handles
def open_generator(enter: StageListener, request: OpenGenerator) -> Builder:
    options = CompileOptions(request.case.compile_options).inductor
    if timed := [key for key, value in options.items() if value and _NEEDS_GPU.search(key)]:
        raise CrosspathError(
            f"the compile option {timed[0]} needs a GPU, which --target does without.",
            "Leave one of them out.",
        )
    return Builder(enter, request.case)


@handles
def generate(builder: Builder, request: Generate) -> Generated:
    builder.enter("compile")
    if not torch.version.cuda:
        raise Unsupported(
            "this torch was built without CUDA, which Inductor needs even to generate code; "
            "install the default Linux wheel, which works with no GPU"
        )
    if not importlib.util.find_spec("triton"):
        raise Unsupported(
            "Triton is not installed; torch's default Linux wheel brings the release that it needs"
        )
    from crosspath.capture.internals import absent_gpu

    chip, wrappers = CHIPS[builder.case.device], list[Wrapper]()
    attention, findings = AssumedAttention(chip), Findings()
    with absent_gpu.pretending(chip, lambda source: wrappers.append(Wrapper(source))):
        with attention.in_force():
            tracing, notices = _trace(builder)
        for number, wrapper in enumerate(wrappers, 1):
            findings.drafts += wrapper.all_drafts()
            wrapper.add_to(findings, number)
        with contextlib.closing(Assemblies(findings, request.stages)) as assemblies:
            for draft in (d for d in findings.drafts if d.kernel.language == "triton"):
                name, source = draft.kernel.name, draft.code["source"]
                assemblies.add(draft, absent_gpu.assembler(name, source, chip))
    found = Generated(**vars(findings.listing()), status="ok", reason=None)
    found.notices = [*notices, *_assumptions(chip, list(attention.chosen))]
    found.graphs, found.breaks = tracing.graphs, tracing.breaks()
    found.kernel_count, found.kernel_unit = len(findings.drafts), "calls"
    return found


def _trace(builder: Builder) -> tuple[Tracing, list[Notice]]:
    from crosspath.capture.internals import absent_gpu

    case, workload, dtype = builder.case, builder.workload, builder.model.dtype
    notices = []
    precision.configure_torch("cpu", dtype)
    options = CompileOptions(case.compile_options)
    stored = precision.storage_dtype(case.dtype, case.autocast)
    with absent_gpu.fake_tensors(), options.applied(), Tracing() as tracing, Annotating():
        empty_on(workload, stored, _GPU)
        compiled = options.compile(workload.module, absent_gpu.backend(options.inductor))
        try:
            mixed = Target(_GPU, dtype, case.autocast).mixed_precision()
            with mixed, torch.set_grad_enabled(workload.train):
                compiled(*workload.inputs.args, **workload.inputs.kwargs)
        except absent_gpu.NEEDS_VALUES as error:
            notices.append(notice("list-stops", place=_stopping_place(error, tracing)))
    if not tracing.graphs:
        raise Unsupported(tracing.why_nothing_compiled())
    return tracing, notices + [notice("eager-ops-unlisted")] * bool(tracing.breaks())


def _stopping_place(error: Exception, tracing: Tracing) -> str | None:
    """Newer Dynamo blames the line of the `def`, so the next graph break is taken instead."""
    raised = raised_at(error)
    file, _, line = (raised or ":0").rpartition(":")
    later = (b for b in tracing.breaks() if b.file == file and b.line >= int(line))
    return next((f"{found.file}:{found.line}" for found in later), raised)


def _assumptions(chip: Chip, attention: list[str]) -> Iterator[Notice]:
    yield notice("generated-only", chip=chip.name, example=chip.example)
    if chip.is_amd:
        yield notice("assembled-only", chip=chip.name, generated_as=chip.generated_as)
    if attention:
        yield notice("assumed-attention", ops=" and ".join(attention))
    yield notice("assumed-block-sizes")
