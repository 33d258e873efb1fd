"""`tune -- COMMAND`, on programs whose speed is set by sleeping."""

import json
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import crosspath
from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.commands.tune.program.in_place import InPlace
from crosspath.commands.tune.program.parts import components_of, weigh_again
from crosspath.commands.tune.program.printed import Printed
from crosspath.commands.tune.program.records import CallKind, PartOrder, PartReport, ProgramReport
from crosspath.commands.tune.program.runs import ProgramRun
from crosspath.commands.watch.records import Component
from crosspath.paths import standalone
from crosspath.paths.standalone.swap import ModuleState
from marks import needs_onnx_cuda

# Dynamo gives up on each forward at once, so that the default candidate costs no compile.
LIBRARY = """
    import time

    class Cache:
        def __init__(self):
            self.seen, self.kind = torch.zeros(1, 2, 4), "plain"
            self.unread = [torch.Generator(), print]

    def is_slow():
        return not torch.compiler.is_exporting()

    class Encoder(nn.Linear):
        @torch.compiler.disable
        def forward(self, x):
            time.sleep(0.1 * is_slow())
            return super().forward(x).tanh()

    class Decoder(nn.Linear):
        @torch.compiler.disable
        def forward(self, x, cache, is_prefill=False):
            time.sleep((0.06 if is_prefill else 0.01) * is_slow())
            x = x.cos() if is_prefill else x
            cache.seen = torch.cat([cache.seen, super().forward(x)[:, None]], 1)
            return {"next": cache.seen.sum(1).sin(), "cache": cache}

    class Pipeline:
        def __init__(self, seed=0):
            torch.manual_seed(seed)
            self.encoder, self.decoder = Encoder(4, 4).eval(), Decoder(4, 4).eval()
            self.scale = nn.Linear(4, 1).eval()

        def write(self, x, steps=12):
            x, cache = self.encoder(x), Cache()
            x = self.decoder(x, cache=cache, is_prefill=True)["next"]
            for _ in range(steps):
                x = self.decoder(x, cache=cache)["next"]
            return self.scale(x), cache.seen.shape[1]
"""
PROGRAM = """
    import os, time
    from library import Pipeline

    pipe = Pipeline()
    started = time.time()
    score, length = pipe.write(torch.ones(1, 4))
    print(f"{score.item():.7f} after {length} in process {os.getpid()}: {time.time() - started} s")
"""
WITHOUT_CROSSPATH = """
    import copy, json, runpy, sys
    sys.modules["crosspath"] = None
    from library import Pipeline

    apply = runpy.run_path("ship/apply.py")["apply"]
    plain, pipe, x = Pipeline(), Pipeline(), torch.randn(1, 4, requires_grad=True)
    parts, found = apply(pipe), {}
    with torch.no_grad():
        torch.testing.assert_close(pipe.write(x, 20), plain.write(x, 20))
        for _ in range(2):
            torch.testing.assert_close(pipe.encoder(x.repeat(2, 1)), plain.encoder(x.repeat(2, 1)))
    found["counts"] = {name: [p.swapped_calls, p.original_calls] for name, p in parts.items()}
    sources = ([x, each.encoder.weight, each.decoder.bias] for each in (pipe, plain))
    gradients = (torch.autograd.grad(p.write(x, 2)[0], s) for p, s in zip((pipe, plain), sources))
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        twin = copy.deepcopy(pipe.encoder)
        for each in (twin, pipe.encoder, plain.encoder):
            each.weight.mul_(2)
        torch.testing.assert_close([twin(x), pipe.encoder(x)], [plain.encoder(x)] * 2)
        for each in (pipe, plain):
            each.decoder.bias = nn.Parameter(torch.ones(4))
        torch.testing.assert_close(pipe.write(x), plain.write(x))
    for name, other in (("weights", Pipeline(seed=1)), ("model", nn.ReLU())):
        try:
            apply(other)
        except ValueError as error:
            found[name] = str(error)
    print(json.dumps(found))
"""
# Right on all that it is verified on. In the program, it is wrong on its 7th call.
LATE = """
    import os
    from crosspath.paths.export import GraphCompiled

    KNOBS = ()

    class Late(GraphCompiled):
        def run(self, tensors):
            self.function = getattr(self, "function", None) or self.graph.program.module()
            outputs = self.function(*tensors)
            is_in_program = "CROSSPATH_WORKER_FOLDER" not in os.environ
            is_late = tensors[1].shape[1] == 8
            return [each * 1.01 for each in outputs] if is_in_program and is_late else outputs

    def prepare(workload, target):
        return Late(workload, target)

    CAPABILITIES = {"uses_torch_export": True}
"""


# Slower than that one, and faster than eager.
STEADY = LATE.replace("* 1.01", "* 1").replace(
    "return [each", "__import__('time').sleep(0.003)\n            return [each"
)


def tuned(project, *flags, env=None, library=LIBRARY, program=PROGRAM):
    project.write("library.py", library)
    project.write("main.py", program)
    with pytest.MonkeyPatch.context() as patch:
        # There is time for each part, and none for a change or for a second pair of runs.
        patch.setattr("crosspath.commands.tune.search.Search._next_wave", lambda _: [])
        patch.setattr("crosspath.commands.tune.program.in_place._MOST_PAIRS", 1)
        done = project.cli("tune", *flags, "--out", "run", "--", sys.executable, "main.py", env=env)
    assert done.returncode == 0, done.stderr
    return crosspath.load(project.root / "run"), done


@pytest.fixture(scope="module")
def shipped(module_project):
    return tuned(module_project, "--paths", "onnx", "--to", "ship")


def test_each_component_is_weighed_tuned_and_swapped_in(shipped):
    run, done = shipped
    program = run.environment["program"]
    parts = {part["component"]: part for part in program["components"]}
    assert {name: (part["calls"], part["winner"]) for name, part in parts.items()} == {
        "pipe.decoder": (13, "onnx"),
        "pipe.encoder": (1, "onnx"),
        "pipe.scale": (1, None),
    }
    assert program["same_output"] is True and program["after_s"] < program["before_s"]
    assert program["compared"] | {"error": 0} == {
        "tolerance": 1e-3,
        "returns": 1,
        "varying_returns": 0,
        "error": 0,
        "printed_lines": 1,
        "varying_lines": 1,
    }
    kinds = parts["pipe.decoder"]["parts"]
    assert {each["name"]: (each["swapped_calls"], each["checked_calls"]) for each in kinds} == {
        "pipe.decoder as on call 1": (1, 1),
        "pipe.decoder as on call 2": (12, 12),
    }
    assert all(row.share == parts[row.component]["share"] for row in run.results)
    assert "more than once" in done.stderr.splitlines()[0]
    assert "runpy.run_path('ship/apply.py')['apply'](pipe)" in done.stdout
    assert all("pipe.scale" in run.render(format) for format in ("html", "markdown"))


def test_the_page_says_when_a_swap_gains_by_leaving_out_cudnn(module_project, shipped):
    run = crosspath.load(module_project.root / "run")
    assert "cuDNN" not in run.render("markdown")
    next(row for row in run.results if row.chosen).notices.append(notice("no-cudnn-attention"))
    assert run.render("markdown").count("not cuDNN") == 1


def test_apply_needs_no_crosspath_and_leaves_other_calls_to_the_original(module_project, shipped):
    file = module_project.write("shipped.py", WITHOUT_CROSSPATH)
    done = subprocess.run([sys.executable, file], cwd=file.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["counts"] == {"pipe.decoder": [21, 0], "pipe.encoder": [1, 2]}
    assert done.stderr.count("pipe.encoder: a call goes") == 1 and "x is [2, 4]" in done.stderr
    assert "other weights" in found["weights"] and "none of the tuned parts" in found["model"]


def test_a_compiled_winner_can_be_traced_through_an_apply_that_runpy_has_run(tmp_path):
    (file := tmp_path / "apply.py").write_text(standalone.source(standalone.file_of("apply")))
    names, layer, x = runpy.run_path(str(file)), nn.Linear(2, 2), torch.ones(2)
    form, _ = names["describe_call"](layer, (x,), {})
    part = names["own_part"](layer, {"label": "a", "form": form, "results": (("tensor", 1), ())})
    compiled = torch.compile(lambda x: part(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), (layer(x),))
    assert sys.modules[part.forward.__globals__["__name__"]].run_flat is names["run_flat"]


def test_a_programs_folder_is_known_as_ours_until_it_is_edited(module_project, shipped):
    from crosspath.commands.export.folder import refuse_other_files

    folder = module_project.root / "ship"
    assert folder / "pipe_encoder/model.onnx" in refuse_other_files(folder)
    (mine := folder / "pipe_encoder/notes.txt").write_text("mine")
    with pytest.raises(CrosspathError, match=r"pipe_encoder/notes\.txt"):
        refuse_other_files(folder)
    mine.unlink()


def test_a_winner_that_goes_wrong_later_in_the_program_gives_way_to_the_next(project):
    # A hook leaves the encoder alone.
    hooked = "self.encoder.register_forward_hook(lambda *_: None); self.scale ="
    library = LIBRARY.replace("self.scale =", hooked)
    env = project.plant_paths(late=LATE, steady=STEADY)
    run, done = tuned(project, "--paths", "late,steady", "--jobs", "4", env=env, library=library)
    prefill, steps = (f"pipe.decoder as on call {n}" for n in (1, 2))
    rows = {row.model: row for row in run.results if row.path == "late"}
    assert rows[steps].is_correct and "on its call 7" in rows[steps].taken_back
    chosen = {row.model: row.path for row in run.results if row.chosen}
    assert chosen == {prefill: "late", steps: "steady"}
    assert "steady takes 12 calls" in done.stdout and "left alone: it has a hook" in done.stdout
    assert run.environment["program"]["same_output"] and "late was taken back" in done.stdout


def test_with_no_budget_left_a_wrong_winners_calls_stay_with_the_original(project):
    env = project.plant_paths(late=LATE)
    library = LIBRARY.replace("0.1 * is_slow()", "0")
    run, done = tuned(project, "--paths", "late", "--budget", "1", env=env, library=library)
    assert [row.path for row in run.results if row.chosen] == ["eager"]
    assert "Nothing is swapped" in done.stdout and "late was taken back" in done.stdout
    assert "on call 1: left alone: the budget ended before its turn" in done.stdout


@pytest.mark.parametrize("device, is_tuned", [("cpu", False), ("cuda:0", True)])
def test_a_gpus_start_up_does_not_hide_a_component_that_matters_once_it_is_warm(device, is_tuned):
    def run(**seconds):
        components = [Component(n, [], "Net", None, device, 1, s) for n, s in seconds.items()]
        parts = {n: PartReport(None, [CallKind(1, [1], 1)], seconds=s) for n, s in seconds.items()}
        report = ProgramReport(components, parts, 0, sum(seconds.values()), 0, 1)
        return ProgramRun(report, "", 0, 0, False)

    parts = [p for each in components_of(run(unet=3, vae=0.06, conv=0.02)) for p in each.parts]
    weigh_again(parts, run(unet=0.1, vae=0.03, conv=0.001))
    assert [part.name for part in parts if not part.left_alone] == ["unet"] + ["vae"] * is_tuned


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--to", "ship"]])
@pytest.mark.parametrize(
    "path", ["inductor:aot", "xla", pytest.param("onnx", marks=needs_onnx_cuda)]
)
def test_on_a_gpu_a_part_is_weighed_once_it_is_warm_and_swapped_in(project, path, flags):
    library = LIBRARY.replace(".eval()", ".cuda().eval()").replace("2, 4)", "2, 4).cuda()")
    # Only the encoder's first call is slow, and the prefill is quick.
    library = library.replace("0.1 * is_slow()", "0.5 * next(COLD, 0)").replace("0.06", "0")
    library = library.replace("import time", "import time; COLD = iter([1])")
    if path == "xla":  # which would compile for each new length, and lose
        library = library.replace("[:, None]], 1)", "[:, None]], 1)[:, -2:]")
    program = PROGRAM.replace("ones(1, 4)", "ones(1, 4).cuda()")
    run, done = tuned(project, "--paths", path, *flags, library=library, program=program)
    (encoder,) = (c for c in run.environment["program"]["components"] if "enc" in c["component"])
    assert "once it is warm" in encoder["parts"][0]["left_alone"] and encoder["before_s"] < 0.5
    # On a GPU that other tests share, the small components can be slow enough to be tuned too.
    steps = [row for row in run.results if row.model == "pipe.decoder as on call 2"]
    assert [row.path for row in steps if row.chosen] == [path], done.stdout
    assert run.environment["program"]["same_output"] and "takes 12 calls" in done.stdout


@pytest.mark.parametrize(
    "swapped_s, is_kept, timed",
    [([0.5], True, 1), ([1.2, 0.5, 0.5], True, 2), ([1.2] * 3, False, 3)],
)
def test_with_no_budget_left_one_slow_run_does_not_take_a_swap_back(swapped_s, is_kept, timed):
    times = iter([1.0, *swapped_s])

    def run(why, orders, tolerance):
        seconds = next(times) if orders["net"].how else 1.0
        parts = {"net": PartReport(seconds=seconds, swapped_calls=1)}
        return ProgramRun(ProgramReport([], parts, 0, seconds, 0, 1), "", 0, seconds, False)

    swaps = {"net": PartOrder("net", "", how="lines")}
    trial = InPlace(
        SimpleNamespace(run=run), {"net": PartOrder("net", "")}, swaps, 1e-3, lambda *_: None
    )
    trial.settle([], SimpleNamespace(left_s=0))
    assert (bool(trial.swaps), len(trial.before)) == (is_kept, timed)


@pytest.mark.parametrize(
    "after, differs",
    [
        ("pid 9: cat 0.51234571 in 0.4 s, 31 it/s", False),
        ("pid 9: cat 0.51234 in 12 ms, 3.1 it/s", False),
        ("50%\rpid 9: cat 0.5123457 in 1.2 s, 9 it/s", False),
        ("pid 9: dog 0.5123457 in 1.2 s, 9 it/s", True),
        ("pid 9: cat 0.5223457 in 1.2 s, 9 it/s", True),
        ("pid 9: cat nan in 1.2 s, 9 it/s", True),
        ("pid 9: cat 0.5123457 in 1.2 s, 9 it/s\nmore", True),
    ],
)
def test_printed_text_may_differ_only_in_times_rounding_and_what_always_varies(after, differs):
    plain = [f"pid {pid}: cat 0.5123457 in 1.2 s, 9 it/s" for pid in (1, 2)]
    printed = Printed(["downloading\n" + plain[0], *plain], 1e-3)
    assert bool(printed.difference(after)) == differs


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--", "sh", "-c", "echo oops >&2; exit 3"], "exited with 3: oops"),
        (["--", "true"], "not seen to call an nn.Module"),
        (["mlp", "--", "true"], "A model does not go with a command"),
        (["--train", "--", "true"], "--train does not go with a command"),
        (["--", "nosuchthing"], "there is no command"),
        ([], "no model was named"),
    ],
)
def test_a_command_that_cannot_be_tuned_is_refused(project, arguments, message):
    done = project.cli("tune", *arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    "change, is_noticed",
    [
        (lambda net: setattr(net[0], "cached", torch.ones(2)), False),
        (lambda net: setattr(net[0], "in_features", 2), False),
        (lambda net: net.append(nn.ReLU()), True),
        (lambda net: net[1].train(), True),
        (lambda net: net[0].weight.detach()[0, 0].add_(1), True),
        (lambda net: net[0].weight.data.mul_(2), True),
        (torch.inference_mode()(lambda net: net.double()), True),
        (lambda net: net[0].register_forward_hook(print), True),
        (lambda net: setattr(net[0], "forward", print), True),
        (lambda net: setattr(net[0], "weight", nn.Parameter(torch.ones(2, 2))), True),
    ],
)
def test_a_change_to_a_swapped_module_is_noticed(change, is_noticed):
    state = ModuleState(net := nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval())
    change(net)
    assert [state.has_changed(), state.has_changed()] == [is_noticed] * 2
