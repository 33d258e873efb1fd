import signal

import pytest
import torch

import crosspath
from crosspath.base.errors import CrosspathError
from crosspath.commands.tune.command import tune
from crosspath.commands.tune.planner import Candidate
from crosspath.commands.tune.pool import CandidatePool
from crosspath.engine.knobs import Knob
from crosspath.engine.options import read_options
from crosspath.engine.path_registry import known_paths
from crosspath.engine.prepare import prepare_with_calls
from crosspath.engine.session import open_session

# A call takes a set time on each path, so that no test depends on the machine's speed.
SLEEPY = """
    import time

    @torch.library.custom_op("test::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.02)
        return x.clone()

    slow.register_fake(torch.empty_like)

    class Net(nn.Module):
        def forward(self, x):
            return slow(x)

    def build():
        return Net().eval(), (torch.randn(3, 4),)
"""
PLANTED = """
    from crosspath.paths.eager import TorchCallable

    def prepare(workload, target):
        first = workload.inputs.args[0].clone()
        return TorchCallable(workload, target, {})
"""
PLANTS = {
    "wrong": "lambda x: x + 1",
    "memo": "lambda x: first.clone()",
    "twin": "workload.module",
    "quick": "torch.clone",
}
TOKENS = """
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.inner = nn.Embedding(50, 512), nn.Linear(512, 512)
            self.head = nn.Linear(512, 5)

        def forward(self, ids):
            return self.head(self.inner(self.embed(ids)).mean(1))

    def build():
        return Classifier().eval(), (torch.randint(50, (4, 64)),)
"""


@pytest.fixture(scope="module")
def stopped_then_resumed(module_project):
    project = module_project
    project.write("net.py", SLEEPY)
    env = project.plant_paths(**{name: PLANTED.format(call) for name, call in PLANTS.items()})
    flags = ["--paths", ",".join(PLANTS), "--threads", 1, "--jobs", 2, "--out", "run"]
    process = project.popen("tune", "net.py", *flags, env=env)
    assert any("best so far" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    said = process.communicate()[1]
    assert process.returncode == 130, said
    stopped = crosspath.load(project.root / "run")
    done = project.cli("tune", "net.py", *flags, "--resume", env=env)
    assert done.returncode == 0, done.stderr
    return stopped, said, crosspath.load(project.root / "run"), done


def test_only_the_path_that_is_right_and_faster_is_chosen(stopped_then_resumed):
    *_, run, done = stopped_then_resumed
    rows = {row.path: row for row in run.results}
    assert rows.keys() == {"inductor", "eager", *PLANTS}
    assert [row.path for row in run.results if row.chosen] == ["quick"]
    assert rows["wrong"].status == "wrong" and rows["wrong"].latency_ms is None
    assert rows["memo"].status == "ok" and rows["memo"].findings and not rows["memo"].confirmed
    winner = rows["quick"]
    assert winner.confirmed and rows["inductor"].confirmed and winner.search_ms != winner.latency_ms
    ratio = winner.speedup_over_default
    assert ratio.low > 1 if ratio else "disturbed" in winner.missing["speedup_over_default"]
    assert names_the_winner(done.stdout)
    assert run.environment["tuning"]["rivals"]["inductor"] == "slower"


def names_the_winner(page):
    """On a busy machine the page names what was taken, and calls it no winner."""
    return "Use quick" in page or "disturbed. quick was taken" in page


def test_ctrl_c_keeps_the_best_so_far_and_resume_tries_only_the_rest(stopped_then_resumed):
    stopped, said, run, done = stopped_then_resumed
    (best,) = (row for row in stopped.results if row.chosen)
    assert not stopped.complete and not best.confirmed and "--resume --out run" in said
    assert "It has not been timed again" in " ".join(str(stopped).split())
    assert (
        ", wrong:" not in done.stderr and run.results[0].compile_s == stopped.results[0].compile_s
    )


def test_resume_refuses_a_run_of_other_paths(module_project, stopped_then_resumed):
    flags = ["--paths", "eager", "--threads", 1, "--out", "run", "--resume"]
    done = module_project.cli("tune", "net.py", *flags)
    assert done.returncode == 2 and "it has another value of paths" in done.stderr


@pytest.mark.parametrize("format", ["table", "markdown", "csv", "html"])
def test_the_stored_run_opens_in_every_format(stopped_then_resumed, format):
    page = crosspath.report(stopped_then_resumed[2], format=format)
    assert "speedup_over_default_median" in page if format == "csv" else names_the_winner(page)


def test_a_lower_precision_is_held_to_the_allowed_error_and_the_winner_is_exported(
    project, monkeypatch
):
    # Or noise in so short a call would decide whether one is worth a try.
    hoped_ms = lambda _, ms, change: 0 if change.bits else ms  # noqa: E731
    monkeypatch.setattr("crosspath.commands.tune.planner.Planner._hoped_ms", hoped_ms)
    project.write("net.py", TOKENS)
    options = {"paths": "onnx", "threads": 1, "progress": False}
    run = tune("net.py", allow_error=1e-5, to="ship", **options)
    lossy = [row for row in run.results if row.is_lossy]
    assert lossy and all(row.status == "imprecise" and row.error > 1e-5 for row in lossy)
    assert all(0.9 < row.cosine_similarity < 1 and row.top1_agreement is not None for row in lossy)
    (winner,) = (row for row in run.results if row.chosen)
    assert "check.py" in winner.exported and (project.root / "ship/check.py").exists()
    assert next(row for row in run.results if row.path == "onnx").dynamic_axes == {"ids": [0, 1]}
    source = {}
    exec((project.root / "net.py").read_text(), source)
    model, args = source["build"]()
    given, threads = {"model": model, "args": args, "kwargs": {}}, torch.get_num_threads()
    with torch.no_grad():
        exec(winner.snippet, given)
        torch.set_num_threads(threads)
        got = torch.as_tensor(given["fast"](*args)[0]).reshape(-1)
        torch.testing.assert_close(got, model(*args).reshape(-1)[: len(got)])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"budget": 0}, "--budget is 0"),
        ({"allow_error": -1.0}, "--allow-error is -1.0"),
        ({"for_": "speed"}, "there is no goal 'speed'"),
        ({"train": True, "to": "ship"}, "--train does not go with --to"),
        ({"quantize": "int8"}, "--quantize does not go with tune"),
        ({"sweep": {"nope": [1]}}, "there is no setting 'nope'"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, options, message):
    with pytest.raises(CrosspathError, match=message):
        tune("mlp", **options)


WRONG_AT_ANY_PRECISION = """
    class Net(nn.Linear):
        def forward(self, x):
            is_low = self.weight.dtype != torch.float32 and torch.compiler.is_compiling()
            return super().forward(x) * (1.3 if is_low else 1)

    def build():
        return Net(16, 16).eval(), (torch.randn(4, 16),)
"""


def test_a_lower_precision_is_imprecise_only_if_eager_is_as_far_off_in_it(project):
    project.write("net.py", WRONG_AT_ANY_PRECISION)
    settings = read_options({"device": "cpu", "progress": False})
    with open_session("tune", settings) as session:
        (spec,) = settings.specs("net.py")
        default = settings.case(spec, known_paths()["inductor"], "cpu")
        field = CandidatePool(
            session, prepare_with_calls(session, spec, (), False), default, 1e-5, False, None
        )
        half = Knob("bfloat16", {}, group="precision", transforms={"precision": "bfloat16"})
        jobs = [field.add(Candidate(known_paths()[p], (half,))) for p in ("eager", "inductor")]
        for job in jobs:
            field.verify(job)
    assert [job.row.status for job in jobs] == ["imprecise", "wrong"]
