"""`--target`: Inductor's kernels for a chip, generated and never run."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from crosspath.base.errors import CrosspathError, Unsupported, raised_at
from crosspath.base.notices import Notice, notice
from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.inductor_wrapper import Wrapper
from crosspath.capture.internals.assumed_attention import AssumedAttention
from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.capture.internals.inductor_annotations import Annotating
from crosspath.capture.kernel_builder import KernelTrace
from crosspath.capture.kernels.triton_binaries import Assemblies
from crosspath.commands.kernels.records import CrossCompile, OpenCrossCompiler
from crosspath.models.workload.module_state import read_slots, write_slot
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Workload
from crosspath.paths.contract import Target
from crosspath.records.chips import CHIPS, Chip
from crosspath.records.measurements import Compilation, KernelList, Profile
from crosspath.records.row import PassResult, status_of
from crosspath.verify import precision
from crosspath.worker.builder import BuiltModel
from crosspath.worker.context import WorkerContext

_NEEDS_GPU = re.compile(r"autotune|tuning|benchmark|cudagraph|freezing")
_GPU = torch.device("cuda", 0)


def open_cross_compiler(context: WorkerContext, request: OpenCrossCompiler) -> None:
    options = CompileOptions(request.case.compile_options).inductor
    if timed := [key for key, value in options.items() if value and _NEEDS_GPU.search(key)]:
        raise CrosspathError(
            f"the compile option {timed[0]} needs a GPU, which --target does without.",
            "Leave one of them out.",
        )


def cross_compile(
    built: BuiltModel, request: CrossCompile
) -> PassResult[Compilation, Profile, KernelList]:
    built.enter("compile")
    if not torch.version.cuda:
        raise Unsupported(
            "this torch was built without CUDA, which Inductor needs even to generate code; "
            "install the default Linux wheel, which works with no GPU"
        )
    if not importlib.util.find_spec("triton"):
        raise Unsupported(
            "Triton is not installed; torch's default Linux wheel brings the release that it needs"
        )
    from crosspath.capture.internals import fake_gpu

    chip, wrappers = CHIPS[built.case.device], list[Wrapper]()
    attention, findings = AssumedAttention(chip), KernelTrace()
    with fake_gpu.fake_device(chip, lambda source: wrappers.append(Wrapper(source))):
        with attention.in_force():
            tracing, notices = _trace(built)
        for number, wrapper in enumerate(wrappers, 1):
            findings.builders += wrapper.all_builders()
            wrapper.add_to(findings, number)
        with contextlib.closing(Assemblies(findings, request.stages)) as assemblies:
            for kernel in (d for d in findings.builders if d.kernel.language == "triton"):
                name, source = kernel.kernel.name, kernel.code["source"]
                assemblies.add(kernel, fake_gpu.assembler(name, source, chip))
    return PassResult(
        Compilation(graphs=tracing.graphs, breaks=tracing.breaks()),
        Profile(kernel_count=len(findings.builders), kernel_unit="calls"),
        KernelList(**vars(findings.listing())),
        status=status_of("ok"),
        notices=[*notices, *_assumptions(chip, list(attention.chosen))],
    )


def _trace(built: BuiltModel) -> tuple[Tracing, list[Notice]]:
    from crosspath.capture.internals import fake_gpu

    case, workload, dtype = built.case, built.workload, built.info.dtype
    notices = []
    precision.configure_torch("cpu", dtype)
    options = CompileOptions(case.compile_options)
    stored = precision.storage_dtype(case.dtype, case.autocast)
    with fake_gpu.fake_tensors(), options.applied(), Tracing() as tracing, Annotating():
        empty_on(workload, stored, _GPU)
        compiled = options.compile(workload.module, fake_gpu.backend(options.inductor))
        try:
            mixed = Target(_GPU, dtype, case.autocast).mixed_precision()
            with mixed, torch.set_grad_enabled(workload.train):
                compiled(*workload.inputs.args, **workload.inputs.kwargs)
        except fake_gpu.NEEDS_VALUES as error:
            notices.append(notice("list-stops", place=_stopping_place(error, tracing)))
    if not tracing.graphs:
        raise Unsupported(tracing.why_nothing_compiled())
    if tracing.breaks():
        notices.append(notice("eager-ops-unlisted"))
    return tracing, notices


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


def empty_on(workload: Workload, dtype: torch.dtype | None, device: torch.device) -> None:
    """Under a fake mode this allocates nothing. Ties and strides are kept."""
    made: dict[int, Tensor] = {}

    def empty(tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            is_cast = dtype and tensor.is_floating_point() and tensor.element_size() > 1
            like = {"dtype": dtype if is_cast else tensor.dtype, "device": device}
            new = torch.empty_strided(tensor.shape, tensor.stride(), **like)  # type: ignore[arg-type]
            is_parameter = isinstance(tensor, nn.Parameter)
            made[id(tensor)] = (
                nn.Parameter(new, tensor.requires_grad)
                if is_parameter
                else new.requires_grad_(tensor.requires_grad)
            )
        return made[id(tensor)]

    slots, workload.inputs = map_tensors(
        held := (read_slots(workload.module), workload.inputs), empty
    )
    for name in held[0]:
        write_slot(workload.module, name, slots[name])
