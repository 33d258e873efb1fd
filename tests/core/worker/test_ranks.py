"""A model split over ranks is right, lists what it exchanges, and ends cleanly."""

import json
import os
import signal
import time

import psutil
import pytest

import crosspath

BATCH, SEQ, DIM = 2, 6, 32
SIZES = [f"--set={s}" for s in (f"batch={BATCH}", f"seq={SEQ}", f"dim={DIM}", "heads=8")]
ON_TWO = ("--ranks", "2", "--device", "cpu")
ACTIVATION_BYTES = BATCH * SEQ * DIM * 4
# The last rank stops before its first collective, so the other is left waiting in that one.
STALLING = """
import os, pathlib, time

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
            pathlib.Path("pid").write_text(str(os.getpid()))
            pathlib.Path("pid").rename("stalled")
            time.sleep(999)
        return self.down(self.up(x).relu())

def build():
    return Net().eval(), (torch.randn(3, 4),)

def sharding(module):
    return {"columns": ["u*"], "rows": ["down"]}
"""


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_stalling(project, *arguments):
    """The command, its stalled rank, and every process that it has started."""
    project.write("net.py", STALLING)
    parent = project.popen(
        *("run", "net.py", *ON_TWO, "--format", "json", *arguments),
    )
    marker = project.root / "stalled"
    wait_for(lambda: marker.exists() or parent.poll() is not None)
    assert marker.exists(), parent.communicate()
    family = psutil.Process(parent.pid).children(recursive=True)
    (stalled,) = (process for process in family if process.pid == int(marker.read_text()))
    return parent, stalled, family


def sizes(row):
    return [(found["kind"], found["bytes"]) for found in row["collectives"]]


@pytest.fixture(scope="module")
def two_ranks(module_project):
    return module_project.rows("run", "llama-tp", *ON_TWO, *SIZES, "--out", "o")


@pytest.mark.parametrize("path", ["eager", "inductor", "xla"])
def test_the_split_layer_is_right_and_sums_its_activations_twice(two_ranks, path):
    row = two_ranks[path]
    assert (row["status"], row["reference"], row["ranks"]) == ("ok", "float64", 2)
    assert row["latency_ms"] and any("2 ranks share the row's threads" in n for n in row["notes"])
    assert sizes(row) == [("all-reduce", ACTIVATION_BYTES)] * 2
    assert all(found["time_ms"] > 0 for found in row["collectives"])
    attention, mlp = (row["source_lines"][found["line"]]["text"] for found in row["collectives"])
    assert "self.out(" in attention and "self.down(" in mlp


def test_onnx_runtime_says_that_it_cannot_split(two_ranks):
    row = two_ranks["onnx"]
    assert row["status"] == "unsupported" and "--ranks" in row["reason"]
    assert row["latency_ms"] is None and row["collectives"] is None


def test_the_table_lists_each_collective(two_ranks, module_project):
    page = crosspath.report(module_project.root / "o")
    assert "float32, 2 ranks" in page
    assert sum("all-reduce" in line and "1.5 kB" in line for line in page.splitlines()) == 6


def test_sequence_parallelism_gathers_and_scatters_instead(project):
    chosen = ("--set", "sequence_parallel=true", "--paths", "eager,xla")
    for row in project.rows("fusion", "llama-tp", *ON_TWO, *SIZES, *chosen).values():
        assert row["status"] == "ok"
        each_half = [("all-gather", ACTIVATION_BYTES), ("reduce-scatter", ACTIVATION_BYTES)]
        assert sizes(row) == each_half * 2


def test_killing_a_rank_costs_its_row_and_leaves_no_process(project):
    parent, stalled, family = start_stalling(project, "--paths", "eager,xla")
    stalled.kill()
    eager, xla = json.loads(parent.communicate(timeout=180)[0])["results"]
    assert eager["status"] == "crashed" and eager["reason"].startswith("rank 1: killed by SIGKILL")
    assert (xla["status"], sizes(xla)) == ("ok", [("all-reduce", 3 * 4 * 4)])
    wait_for(lambda: all(map(gone, family)))


def test_ranks_stay_in_one_group_on_loopback_and_end_with_ctrl_c(project):
    parent, stalled, family = start_stalling(project, "--paths", "eager")
    leader = stalled.parent()
    ranks = leader.children()
    groups = [os.getpgid(rank.pid) for rank in ranks]
    addresses = {link.laddr.ip for rank in ranks for link in rank.net_connections("inet")}
    parent.send_signal(signal.SIGINT)
    parent.communicate(timeout=180)
    assert groups == [leader.pid] * 2
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert parent.returncode == 130
    wait_for(lambda: all(map(gone, family)))


def test_a_stalled_rank_times_out_and_leaves_no_process(project):
    project.write("net.py", STALLING)
    parent = project.popen("run", "net.py", *ON_TWO, "--paths=eager", "--timeout=2", "--out=o")
    started = psutil.Process(parent.pid).children
    wait_for(lambda: len(started(recursive=True)) >= len(started()) + 2)  # both ranks are there
    family = started(recursive=True)
    parent.communicate(timeout=180)
    assert crosspath.load("o").results[0].status == "timeout"
    wait_for(lambda: all(map(gone, family)))


def test_ranks_that_do_not_divide_the_heads_exit_with_2(project):
    done = project.cli("run", "llama-tp", "--ranks", "4", "--device", "cpu", "--paths", "onnx")
    assert done.returncode == 2 and "4 ranks do not divide kv_heads, which is 2" in done.stderr
