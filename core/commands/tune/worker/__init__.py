"""A candidate's lines to paste, and how near its outputs are to the reference."""

from torch import Tensor, nn
from torch.nn import functional as F

from crosspath.commands.export.worker import setup_lines
from crosspath.commands.tune.records import (
    CandidateSummary,
    Close,
    DescribeCandidate,
    ReadApply,
    StudyLayers,
    WriteStartupLines,
)
from crosspath.paths import standalone
from crosspath.paths.transforms.decode_attention import NoticingDecodeAttention
from crosspath.paths.transforms.submodules import joinable_layers
from crosspath.records.row import PassResult
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel, Runner


def describe(runner: Runner, request: DescribeCandidate) -> PassResult[CandidateSummary]:
    found, compiled = CandidateSummary(snippet=_snippet(runner)), runner.compiled
    compiled.reset()
    got = compiled.read(compiled.call(compiled.bind(runner.workload.inputs.fresh())))
    expected = runner.model.reference().expected(1)
    truth = {name: value for name, value in expected.truth.items() if name not in expected.random}
    for name, value in got.items():
        right = truth.get(name)
        if not (
            name.startswith("output") and isinstance(value, Tensor) and isinstance(right, Tensor)
        ):
            continue
        is_vectors = value.is_floating_point() and value.ndim and value.shape[-1] > 1
        if is_vectors and value.numel() and value.shape == right.shape:
            usable = right.isfinite().all(-1) & right.any(-1)
            if usable.any():
                ours, theirs = value[usable].double(), right[usable].double()
                found.cosine_similarity = float(F.cosine_similarity(ours, theirs, -1, 0).min())
            if _are_scores(name, value, runner.workload.module):
                found.top1_agreement = float((value.argmax(-1) == right.argmax(-1)).double().mean())
            break
    return PassResult(found)


def _snippet(runner: Runner) -> str | None:
    lines = setup_lines(runner)
    return _with_heading(lines, runner.model) if lines else None


def _with_heading(lines: str, model: LoadedModel) -> str:
    where = f"on {model.case.device}, in {model.artifacts.model.dtype}"
    return f"# Given model, args and kwargs {where}:\nimport torch\n{lines}"


def _are_scores(name: str, output: Tensor, module: nn.Module) -> bool:
    """Logits, or the result of a last layer that maps to another size, as a classifier's does."""
    last = [layer for layer in module.modules() if hasattr(layer, "out_features")][-1:]
    resizing = [layer for layer in last if layer.in_features != layer.out_features]
    heads = [layer for layer in resizing if layer.out_features == output.shape[-1]]
    return "logit" in name or (output.ndim == 2 and bool(heads))


def startup_lines(context: WorkerContext, request: WriteStartupLines) -> str:
    model = LoadedModel(context, request.artifacts)
    lines = model.path.startup_lines(model.workload, model.target, request.remedy)
    return _with_heading(lines, model)


def close(runner: Runner, request: Close) -> None:
    runner.compiled.close()


def apply_source(context: WorkerContext, request: ReadApply) -> str:
    return standalone.source(standalone.file_of("apply"))


def study_layers(
    context: WorkerContext, request: StudyLayers
) -> tuple[tuple[tuple[str, ...], ...], bool]:
    model = LoadedModel(context, request.artifacts)
    with NoticingDecodeAttention() as attention:
        joinable = joinable_layers(model.workload, model.target)
    return joinable, attention.is_found
