"""`watch`, on real programs. Each that imports Dynamo takes seconds, so they are shared."""

import json
import os
import re
import shlex
import subprocess
import sys
import venv

import pytest
import torch
from torch import nn

import crosspath
from crosspath.capture.internals import patching, program_hooks
from crosspath.commands.watch import launcher as program
from marks import needs_later_torch

PYTHON = sys.executable
TRAINING = """
import sys, sitecustomize
torch.manual_seed(0)
net = nn.Linear(4, 4)
optimiser = torch.optim.SGD(net.parameters(), 0.1)

@torch.compile(backend="aot_eager")
def step(x):
    loss = net(x).square().sum()
    loss.backward()
    optimiser.step()
    print(loss.item())

print(input(), sitecustomize.MINE, sys.path, sys.argv)
for number, rows in enumerate([8, 8, 8, 8, 5]):
    optimiser.param_groups[0]["lr"] = 0.1 if number else 0.2
    step(torch.randn(rows, 4))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def training(module_project):
    """The same program, plain under torch's own logs and then watched."""
    project = module_project
    project.write("train.py", TRAINING)
    project.write("site/sitecustomize.py", "MINE = 'mine'", prelude="")
    search = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    command, env = [PYTHON, "train.py", "--format", "x"], {"PYTHONPATH": search}
    plain = subprocess.run(
        command,
        cwd=project.root,
        env=os.environ | env | {"TORCH_LOGS": "recompiles,graph_breaks"},
        input="typed\n",
        capture_output=True,
        text=True,
    )
    process = project.popen(
        "watch", "--out", "o", "--cost", *command, env=env, stdin=subprocess.PIPE
    )
    stdout, stderr = process.communicate("typed\n")
    watched = subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
    return plain, watched, crosspath.load(project.root / "o")


def test_input_output_status_and_its_own_sitecustomize_pass_through(training):
    plain, watched, run = training
    assert plain.stdout.startswith("typed mine") and watched.stdout == plain.stdout
    assert plain.returncode == watched.returncode == run.results[0].exit_code == 7
    assert "The program exited with 7" in watched.stderr


def test_breaks_and_recompiles_match_torchs_logs_one_for_one(training):
    plain, _, run = training
    (row,) = run.results
    logged = re.findall(r"\[(\S+)\] \S+ Recompiling function \S+ in \S+/(\S+)", plain.stderr)
    ours = [(r.compile_id, f"{r.file.rpartition('/')[2]}:{r.line}") for r in row.recompiles]
    assert ours == logged
    assert {r.kind for r in row.recompiles} == {
        "learning-rate",
        "smaller-batch",
    }
    places = set(re.findall(r"in user code at \S+/(\S+)", plain.stderr))
    assert {found.origin.rpartition("/")[2] for found in row.breaks} == places
    printing = next(found for found in row.breaks if found.kind == "tensor-to-python")
    is_logged = "Failed to trace builtin operator" in plain.stderr  # not in every release
    assert [cause.kind for cause in printing.also] == ["print-or-log"] * is_logged
    assert printing.ops_outside_graphs == 1 and printing.time_ms > 0
    assert row.compile_s >= sum(r.stall_s for r in row.recompiles) > 0


def test_every_format_shows_it_and_the_page_has_a_timeline(training):
    run = training[2]
    for format in ("table", "markdown", "csv", "json", "html"):
        assert "learning-rate" in crosspath.report(run, format=format), format
    page = crosspath.report(run, format="html")
    assert page.count("<title>frame ") == sum(c.phase == "frame" for c in run.results[0].timeline)


def test_bad_input_gets_one_clear_message(project):
    venv.create("bare")
    project.write("taken/mine.txt", "")
    for arguments, said in [
        (["--", "pyhton", "train.py"], "there is no command 'pyhton'"),
        (["--", "bare/bin/python", "-c", "import torch"], "has no torch"),
        (["--capture", "taken", "--", "true"], "not an empty folder"),
        ([], "no command was given"),
    ]:
        done = project.cli(
            "watch", *arguments, env={"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        )
        assert done.returncode == 2 and said in done.stderr and len(done.stderr.splitlines()) == 2
    for options in ({"dtype": "float16"}, {"baseline": "b.json"}, {"stop_after": -1}):
        with pytest.raises(crosspath.CrosspathError):
            crosspath.watch(["true"], **options)
    (row,) = crosspath.watch("env bare/bin/python -c pass").results
    assert row.notice("no-torch")


def in_a_block(function, *calls, backend="eager", **options):
    torch.compiler.reset()
    function = torch.compile(function, backend=backend, dynamic=False)
    with crosspath.watch(**options) as seen:
        for x in calls:
            function(x)
    return seen


def test_a_block_reports_the_limit_skipped_functions_and_cuda_graphs(project):
    def loops(x):
        for _ in range(2):
            print(end="")
        return x.sin()

    with torch._dynamo.config.patch(recompile_limit=2):
        (row,) = in_a_block(lambda x: x.cos(), *map(torch.ones, (2, 3, 4, 5))).results
    assert [r.hit_limit for r in row.recompiles] == [False, True] and row.at_recompile_limit
    seen = in_a_block(loops, torch.ones(2))
    assert "loops" in seen.results[0].skipped[0].function and "Nothing was compiled" in str(seen)
    with pytest.raises(Exception, match="print"), crosspath.watch() as seen:
        torch.compile(lambda: print(torch.ones(1)), backend="eager", fullgraph=True)()
    assert "fullgraph=True" in seen.results[0].skipped[0].reason and "block raised" in str(seen)
    (row,) = in_a_block(lambda x: x.cos(), torch.ones(2), backend="cudagraphs").results
    assert "cpu" in row.cudagraph_skips[0]


def test_a_backward_pass_that_is_compiled_late_is_on_the_timeline(project):
    x = torch.ones(2, requires_grad=True)
    torch.compiler.reset()
    with crosspath.watch() as seen:
        torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(x).backward()
    assert [stall.phase for stall in seen.results[0].timeline] == ["frame", "backward"]


def test_the_gate_fails_on_a_new_break_and_says_why_it_compiles_more(project, monkeypatch):
    x = torch.ones(2)
    project.write("crosspath-baseline.json", '{"format": 1, "models": {"m": {"mode": "eval"}}}', "")
    assert not in_a_block(lambda x: x.sin(), x, check=True, name="job").passed
    assert in_a_block(lambda x: x.sin(), x, update=True, name="job").passed
    stored = json.loads((project.root / "crosspath-baseline.json").read_text())
    assert (list(stored["models"]), list(stored["programs"])) == (["m"], ["job"])
    assert in_a_block(lambda x: x.sin(), x, check=True, name="job").passed
    seen = in_a_block(lambda x: print(end="") or x.sin(), x, x[:1], check=True, name="job")
    new, more = seen.results[0].changes
    assert new.kind == "new-break" and "a batch is smaller" in more.message and not seen.passed


def test_the_gate_on_a_command_records_only_a_program_that_ran(project):
    github = {"GITHUB_ACTIONS": "true"}
    done = project.cli("watch", "--check", "--", PYTHON, "-c", "pass", env=github)
    assert done.returncode == 1 and "::error " in done.stderr and not done.stdout
    assert not crosspath.watch([PYTHON, "-c", "exit(3)"], update=True).passed
    assert not (project.root / "crosspath-baseline.json").exists()
    assert crosspath.watch([PYTHON, "-c", "pass"], update=True).passed
    assert crosspath.watch([PYTHON, "-c", "pass"], check=True).passed


COMPILES_BLIND = {
    "its log cannot grow": "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); write({})",
    "its log is removed": "shutil.rmtree(os.environ['CROSSPATH_WATCH'])",
    "a compile is cut short": "write({'compile': dict(phase='frame', compile_id='0/0', "
    "function='f', start_s=0, seconds=None)})",
    "a process lives on": "write({'versions': {'torch': '2'}}); time.sleep(0.5); "
    "os.fork() or (write({'versions': {'torch': '2'}}), time.sleep(3)); time.sleep(0.2)",
}


@pytest.mark.parametrize("how", COMPILES_BLIND)
def test_a_gate_that_did_not_see_everything_neither_passes_nor_records(project, monkeypatch, how):
    monkeypatch.setattr(program, "_GRACE_S", 0.1)
    assert crosspath.watch([PYTHON, "-c", "pass"], update=True, name="job").passed
    recorded = (project.root / "crosspath-baseline.json").read_text()
    # As the agent writes, without the seconds that importing torch takes.
    agent = "import sys; write = sys.meta_path[0].find_spec.__globals__['write']"
    source = f"import os, resource, shutil, time; {agent}; {COMPILES_BLIND[how]}"
    for flag in ("check", "update"):
        run = crosspath.watch([PYTHON, "-c", source], name="job", **{flag: True})
        assert not run.passed and "so it is not judged" in " ".join(str(run).split())
    assert (project.root / "crosspath-baseline.json").read_text() == recorded


@needs_later_torch("aot_compile does not take this backend")
def test_a_compile_ahead_of_time_is_seen(project):
    def double(x):
        return x * 2

    torch.compiler.reset()
    with crosspath.watch() as seen:
        compiled = torch.compile(double, fullgraph=True, backend="aot_eager")
        compiled.aot_compile(((torch.ones(2),), {}))
    (row,) = seen.results
    assert row.graphs == 1 and row.timeline[0].function.endswith("double")


def test_a_rank_that_has_no_rank_variable_is_known_and_saves_nothing(project, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    (row,) = in_a_block(lambda x: x.sin(), torch.ones(2), capture="one").results
    assert (row.rank, row.captured) == (1, [])
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        (row,) = in_a_block(lambda x: x.sin(), torch.ones(2), capture="zero").results
    finally:
        torch.distributed.destroy_process_group()
    assert (row.rank, len(row.captured)) == (0, 1)


INFERENCE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, x, *, scale):
        return self.proj(x) * scale

net, data = Net().eval(), torch.randn(100_000, 4)
with torch.inference_mode():
    for rows in [2] * 50 + list(range(3, 30)):
        net(data[:rows], scale=torch.tensor(2.0))
"""


def test_a_plain_script_is_captured_and_the_printed_command_runs_it(project):
    project.write("infer.py", INFERENCE)
    done = project.cli("watch", "--capture", "my cap", "--", PYTHON, "infer.py")
    (project.root / "infer.py").unlink()
    calls = list((project.root / "my cap" / "Net").glob("call-*.pt"))
    assert len(calls) == 8 and all(file.stat().st_size < 10_000 for file in calls)
    printed = re.search(r"^crosspath (run .*)", done.stderr, re.MULTILINE)[1]
    assert project.rows(*shlex.split(printed), "--paths", "eager")["eager"]["status"] == "ok"


def test_compiled_modules_and_steps_are_captured_in_place_of_eager_ones(project):
    from crosspath.engine.model_specs import parse_specs
    from crosspath.models.workload.loader import ModelLoader

    def step(net, optimiser, x):
        net(x).sum().backward()
        optimiser.step()

    net, x = nn.Sequential(nn.Linear(4, 4)), torch.ones(3, 4)
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    torch.compiler.reset()
    with crosspath.watch(capture="cap") as seen:
        nn.ReLU()(x)
        expected = torch.compile(net, backend="eager")(x)
        torch.compile(step, backend="eager")(net, optimiser, x)
    assert [each.name for each in seen.results[0].captured] == ["Sequential", "step"]
    assert not nn.modules.module._global_forward_pre_hooks
    module, function = (ModelLoader(spec, 0).make() for spec in parse_specs("cap", {}))
    assert module.module(*module.inputs.args).equal(expected)
    assert function.input_names(function.inputs) == ["x"]


def test_each_hook_is_undone_and_says_when_its_target_has_moved(monkeypatch):
    from torch._dynamo import aot_compile, callback, eval_frame

    for hook, owner, name in [
        (program_hooks.deferred_compiles, callback.CompilationCallbackHandler, "run_end_callbacks"),
        (program_hooks.compiled_calls, eval_frame, "_callback_from_stance"),
        (program_hooks.compiled_modules, eval_frame.OptimizedModule, "__init__"),
        (lambda hear: program_hooks.aot_compiles(hear, hear), aot_compile, "aot_compile_fullgraph"),
    ]:
        before = vars(owner)[name]
        with hook(print):
            assert vars(owner)[name] is not before
        assert vars(owner)[name] is before
        with monkeypatch.context() as moving, pytest.raises(patching.TorchInternalsChanged):
            moving.delattr(owner, name)
            with hook(print):
                pass


@pytest.mark.gpu
def test_on_a_gpu_it_sees_skipped_cuda_graphs_and_waits_of_the_host(project):
    def model(x):
        x.add_(1)
        return x.sin() * int(x.sum().item() > 0)

    torch.compiler.reset()
    function, x = torch.compile(model, mode="reduce-overhead"), torch.ones(8, device="cuda")
    with crosspath.watch(cost=True) as seen:
        for _ in range(8):
            function(x.fill_(1))
    (row,) = seen.results
    assert row.device == "cuda" and "mutated inputs" in row.cudagraph_skips[0]
    assert row.breaks[0].host_waits == 1 and "the host waits" in " ".join(str(seen).split())
