"""The lines that `tune` prints give what the path itself gave."""

import copy
import importlib
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
from torch import nn
from torch._inductor import config as inductor_config

from crosspath.capture.internals import aot
from crosspath.capture.internals.compile_options import KEEPING_GRAPHED_OUTPUTS
from crosspath.capture.kernels import inductor_kernels
from crosspath.engine.path_registry import known_paths
from crosspath.models.workload.workload import Inputs, Workload, to_outcome
from crosspath.paths import snippets
from crosspath.paths.contract import Target
from crosspath.paths.export.graph import ExportedGraph
from crosspath.paths.io_spec import make_io_spec
from crosspath.paths.onnx import export as shipping
from crosspath.paths.transforms import precision, submodules
from crosspath.records.case import ModelTransforms

# A header that is used once is not worth precompiling.
ONE_COMPILE = {"aot_inductor.precompile_headers": False}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(x + nn.functional.gelu(self.proj(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x, scale):
        return self.blocks(x) * scale


class Chatty(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.inner(x)


def inputs(length):
    return Inputs((torch.randn(2, length, 32),), {"scale": torch.rand(32)})


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opened = []

    def prepare(path, module, transforms=None, **options):
        info, transforms, device = (
            known_paths()[path],
            transforms or ModelTransforms(),
            torch.device("cpu"),
        )
        target = Target(
            device,
            "float32",
            threads=torch.get_num_threads(),
            variant=info.variant,
            variant_options=options,
            transforms=transforms,
            dynamic_dims=info.uses_torch_export,
        )
        workload = Workload(copy.deepcopy(module), inputs(3), [inputs(3), inputs(5)])
        precision.apply_transforms(workload.module, transforms, device, "float32")
        opened.append(importlib.import_module(info.module).prepare(workload, target))
        return opened[-1], workload, target

    with torch.no_grad():
        yield prepare
    for compiled in opened:
        compiled.close()


def run_lines(lines, module, example):
    given = {"torch": torch, "model": module, "args": example.args, "kwargs": example.kwargs}
    exec(lines, given)
    return given["fast"]


@pytest.mark.parametrize(
    "path, transforms, options",
    [
        ("eager", ModelTransforms("bfloat16", channels_last=True), {}),
        ("eager", ModelTransforms("bfloat16", autocast=True), {}),
        ("eager", ModelTransforms("int8"), {}),
        (
            "inductor",
            ModelTransforms(regions="blocks"),
            {"freezing": True, "capture_scalar_outputs": True},
        ),
        (
            "onnx",
            ModelTransforms(),
            {"transformer_fusions": True, "weight_bits": 8, "optimization_level": "basic"},
        ),
    ],
)
def test_the_lines_give_the_paths_own_result(prepared, path, transforms, options):
    module, other = Net().eval(), inputs(3 if path == "inductor" else 7)
    exact = module(*other.args, **other.kwargs)
    compiled, workload, target = prepared(path, module, transforms, **options)
    own = compiled.read(compiled.call(compiled.bind(other)))["output"]
    lines = precision.transform_lines(transforms, target.device, "float32") + compiled.snippet()
    compiled.close()
    with torch.enable_grad():
        fast = run_lines(lines, module, workload.inputs)
        # In another thread, and with the names in another order.
        got = ThreadPoolExecutor(1).submit(fast, **other.kwargs, x=other.args[0]).result()
        assert torch.is_grad_enabled() and not inductor_config.freezing
        assert not torch._dynamo.config.capture_scalar_outputs
    assert path == "onnx" or not got.requires_grad
    assert torch.equal(torch.from_numpy(got[0]) if path == "onnx" else got, own)
    is_lossy = bool(transforms.precision or options.get("weight_bits"))
    assert own.dtype == torch.float32 and (1e-4 < (own - exact).abs().max() < 0.1) == is_lossy


def test_aotinductors_lines_leave_the_axis_open_and_its_kernels_are_listed(prepared):
    module, other = Net().eval(), inputs(7)
    _, workload, target = prepared("eager", module)
    workload.calls = [workload.inputs, other]
    lines = snippets.exporting(workload, ExportedGraph(workload, target, dynamic=True))
    lines += snippets.calling_a_package(aot.snippet(ONE_COMPILE, None), target)
    with aot.Recording() as recording:
        fast = run_lines(lines, module, workload.inputs)
    torch.testing.assert_close(*(f(*other.args, **other.kwargs) for f in (fast, module)))
    with pytest.raises(ValueError, match="not exported for these arguments"):
        fast(scale=torch.ones(8), x=other.args[0])
    kernels = inductor_kernels.aot_trace(recording, lambda: None, on_gpu=False).listing()
    assert [kernel.kind for kernel in kernels.kernels] == ["library", "generated"] * 2
    generated = kernels.kernels[1]
    assert "erf" in generated.ops and generated.lines[0].split(":")[0].endswith("test_snippets.py")
    assert generated.name in kernels.files[generated.files["source"]]


def test_a_chosen_thread_count_holds_only_during_a_call(monkeypatch):
    monkeypatch.setattr(snippets, "_ALL_THREADS", 8)
    workload, before = Workload(Net(), inputs(3)), torch.get_num_threads()
    lines = snippets.calling("model", workload, Target(torch.device("cpu"), "float32", threads=1))
    torch.set_num_threads(2)
    try:
        fast = run_lines(lines, torch.get_num_threads, workload.inputs)
        assert (fast(), torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(before)


def test_tf32_is_set_only_during_a_call():
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    workload, before = Workload(Net(), inputs(3)), flags()
    for dtype in ("tf32", "float32"):
        lines = snippets.calling("model", workload, Target(torch.device("cuda"), dtype))
        assert run_lines(lines, flags, workload.inputs)() == (dtype == "tf32",) * 2
        assert flags() == before


def test_the_lines_for_cuda_graphs_copy_a_buffer_that_is_used_again():
    buffer = torch.zeros(1)
    given = {"torch": torch, "compiled": lambda: {"count": buffer.add_(1)}}
    exec(KEEPING_GRAPHED_OUTPUTS, given)
    assert [int(each["count"]) for each in [given["replayed"]() for _ in range(2)]] == [1, 2]
    assert "tree_manager_containers" in given["graphs"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "path, transforms",
    [("eager", ModelTransforms(captured=True)), ("inductor:cudagraphs", ModelTransforms())],
)
def test_a_cuda_graphs_results_stay_as_they_were_returned_in_any_thread(path, transforms):
    info, module = known_paths()[path], Net().eval().cuda()
    given = [(torch.randn(2, 3, 32).cuda(), torch.rand(32).cuda()) for _ in range(8)]
    workload = Workload(module, Inputs(given[0]))
    target = Target(torch.device("cuda", 0), "float32", variant=info.variant, transforms=transforms)
    compiled = importlib.import_module(info.module).prepare(workload, target)
    lines = compiled.snippet()
    compiled.close()
    fast = run_lines(lines, module, workload.inputs)
    results = [fast(*args) for args in given[:4]]
    results += ThreadPoolExecutor(2).map(lambda args: fast(*args), given[4:])
    torch.testing.assert_close(results, [module(*args) for args in given], atol=1e-4, rtol=1e-4)


def test_the_submodules_without_a_break_are_found(prepared):
    module = nn.Sequential(Block(), Chatty(), nn.ReLU())
    target = Target(
        torch.device("cpu"), "float32", transforms=ModelTransforms(regions="submodules")
    )
    assert submodules.find_regions(Workload(module, Inputs(inputs(3).args)), target) == [
        "0",
        "1.inner",
    ]
    assert submodules.repeated_blocks(Net()) == ["blocks.0", "blocks.1"]


def test_weights_past_the_limit_of_a_protobuf_go_into_a_file_beside_it(
    prepared, tmp_path, monkeypatch
):
    compiled, workload, _ = prepared("onnx", Net().eval())
    outcome = to_outcome([("output", torch.zeros(2, 3, 32))])
    monkeypatch.setattr(shipping, "MOST_INLINE_BYTES", 1000)
    compiled.export(tmp_path, make_io_spec(workload, [outcome]))
    assert (tmp_path / "model.onnx.data").stat().st_size >= 2 * 32 * 32 * 4
    onnx.checker.check_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("path", ["onnx", "xla"])
def test_calls_that_are_not_waited_for_give_the_same_result(prepared, path):
    compiled, workload, _ = prepared(path, Net().eval())
    bound = compiled.bind(workload.inputs)
    waited = compiled.read(compiled.call(bound))
    with compiled.pipelined():
        last = [compiled.call(bound) for _ in range(3)][-1]
    assert torch.equal(compiled.read(last)["output"], waited["output"])
