"""`tune --for startup`, and the host's share of a call."""

import pytest
import torch
from torch import nn

import crosspath
from crosspath.base import stats
from crosspath.commands.tune.records import TuneResult
from crosspath.commands.tune.startup import _choose
from crosspath.engine.path_registry import known_paths
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Target
from crosspath.records.run import Run
from planted_rows import row_of

# Matmuls alone, so that no C++ is compiled.
NET = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4, bias=False)
    def forward(self, x):
        return self.proj(x)
def build():
    return nn.Sequential(Block(), Block()).eval(), (torch.randn(3, 4),)
"""


def test_a_remedys_own_lines_are_started_cold_and_warm_and_verified(project, monkeypatch):
    project.write("net.py", NET)
    monkeypatch.setitem(
        vars(known_paths()["inductor"]), "remedies", {"": "caches", "saved-caches": "files"}
    )
    run = crosspath.tune("net.py", for_="startup", paths="inductor", device="cpu", progress=False)
    rows = {row.path: row for row in run.results}
    assert list(rows) == ["inductor", "eager", "inductor+saved-caches"]
    for row in run.results:
        assert row.is_correct and row.took_effect and row.compile_s and row.warm_compile_s
        assert row.latency_ms and not row.notice("dynamo-preloaded")
    assert rows["inductor+saved-caches"].trials and sum(row.chosen for row in run.results) == 1
    assert "load_cache_artifacts" in rows["inductor+saved-caches"].snippet
    assert "warm start" in str(run)


def test_the_lines_for_blocks_compile_them_and_not_the_whole(project):
    from crosspath.paths.inductor.path import startup_lines

    names = {"torch": torch, "nn": nn, "__name__": "net"}
    exec(NET, names)
    model, args = names["build"]()
    lines = startup_lines(
        Workload(model, Inputs(args)), Target(torch.device("cpu"), "float32"), "blocks"
    )
    exec(lines, names | {"model": model})
    assert [bool(each._compiled_call_impl) for each in (model, *model)] == [False, True, True]


def planted(path, warm_s, ms, complexity=1, status="ok"):
    samples = [[ms * (1 + step / 1000)] for step in range(12)]
    timed = {"samples_ms": samples, "latency_ms": stats.latency(samples), "warm_compile_s": warm_s}
    return row_of(
        TuneResult,
        "m",
        path,
        "cpu",
        "float32",
        status=status,
        complexity=complexity,
        confirmed=True,
        is_default=path == "default",
        **timed,
    )


@pytest.mark.parametrize(
    "others, winner, said",
    [
        ([("eager", 0.1, 2, 0), ("aot", 1, 1, 4)], "aot", "8.0× sooner"),
        ([("eager", 0.1, 1, 0), ("aot", 1, 1, 4)], "eager", "80.0× sooner"),
        ([("aot", 1, 1, 4, "wrong"), ("blocks", 7.5, 1, 2)], "default", "on a warm start."),
    ],
)
def test_the_soonest_that_is_right_and_keeps_up_wins(others, winner, said):
    rows = [planted("default", 8, 1), *(planted(*each) for each in others)]
    _choose(rows)
    assert [row.path for row in rows if row.chosen] == [winner]
    run = Run(command="tune", environment={"tuning": {"for": "startup"}}, results=rows)
    assert f"Use {winner}:" in str(run) and said in " ".join(str(run).split())


@pytest.mark.parametrize("flags", [("--to", "ship"), ("--allow-error", "0.1"), ("--paths", "xla")])
def test_what_start_up_has_no_use_for_is_refused(project, flags):
    done = project.cli("tune", "mlp", "--for", "startup", *flags)
    assert done.returncode == 2 and ("--for startup" in done.stderr or "no lines" in done.stderr)


def test_a_tiny_models_time_is_the_hosts_and_run_says_where(project, quiet_machine):
    project.write("net.py", NET)
    run = crosspath.run("net.py", paths="eager,inductor", device="cpu", progress=False)
    eager, row = run.results
    assert eager.guard_ms is None and "Inductor" in eager.missing["guard_ms"]
    assert row.guard_ms >= 0 and row.python_ms > 0 and 0 <= row.launch_ms <= row.graph_ms
    row.host_share, row.latency_ms, row.notices = 0.9, stats.latency([[1.0]] * 5), []
    assert "the host binds, with" in " ".join(str(run).split())
    row.host_share = 0.4
    assert "the host binds" not in str(run)
