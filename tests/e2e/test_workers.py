"""A worker's end costs one row, and the parent's end leaves nothing behind."""

import signal
import time

import psutil
import pytest

import crosspath

ENDING = """
import os, signal, subprocess, time

def prepare(workload, target):
    target.enter("compile")
    {ending}
"""
PLAIN = "def forward(self, x):\n    return self.proj(x).sin()"


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_a_crash_a_kill_or_a_missing_compiler_costs_one_row_each(project):
    project.model("net.py", PLAIN)
    env = project.plant_paths(
        segfault=ENDING.format(ending="os.kill(os.getpid(), signal.SIGSEGV)"),
        killed=ENDING.format(ending="os.kill(os.getpid(), signal.SIGKILL)"),
    )
    env |= {"CXX": "/no/such/compiler", "CROSSPATH_CACHE": ""}
    paths = "eager,segfault,killed,inductor"
    rows = project.rows("run", "net.py", "--paths", paths, "--device", "cpu", env=env)
    assert [row["status"] for row in rows.values()] == ["ok", "crashed", "crashed", "failed"]
    assert "SIGSEGV" in rows["segfault"]["reason"] and rows["segfault"]["stage"] == "compile"
    assert "planted_segfault.py" in rows["segfault"]["traceback"]
    assert "out of memory" in rows["killed"]["reason"]
    assert "install g++" in rows["inductor"]["reason"]
    assert rows["killed"]["latency_ms"] is None and rows["killed"]["missing"]["latency_ms"]


def test_a_hang_times_out_and_no_answer_at_all_exits_with_2(project):
    project.model("net.py", PLAIN)
    env = project.plant_paths(hang=ENDING.format(ending="time.sleep(999)"))
    done = project.cli("run", "net.py", "--paths", "hang", "--timeout", "2", "--out", "o", env=env)
    assert done.returncode == 2 and "did not finish in 2 s" in done.stdout
    assert crosspath.load("o").results[0].status == "timeout"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_ending_the_parent_leaves_no_process_or_folder_and_keeps_finished_rows(project, ending):
    project.model("net.py", PLAIN)
    scratch = project.root / "tmp"
    scratch.mkdir()
    env = project.plant_paths(hang=ENDING.format(ending="subprocess.run(['sleep', '999'])"))
    env |= {"TMPDIR": str(scratch), "CROSSPATH_CACHE": ""}
    parent = project.popen(
        *("run", "net.py", "--paths", "eager,hang", "--jobs", "2", "--out", "o"),
        env=env,
    )
    family = psutil.Process(parent.pid)
    wait_for(lambda: (project.root / "o/run.json").exists())
    wait_for(lambda: crosspath.load("o").results[0].status == "ok")
    wait_for(lambda: "sleep" in [child.name() for child in family.children(recursive=True)])
    children = family.children(recursive=True)
    parent.send_signal(ending)
    _, stderr = parent.communicate()

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, children)) and not list(scratch.iterdir()))
    kept = crosspath.load("o")
    assert [row.status for row in kept.results] == ["ok", "not_run"] and not kept.complete
    assert "Traceback" not in stderr
    assert parent.returncode == (130 if ending == signal.SIGINT else -ending)


@pytest.mark.parametrize("given, seen", [(None, "1"), ("0", "0")])
def test_onnx_runtimes_telemetry_is_off_unless_the_user_chose(project, monkeypatch, given, seen):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given or "")
    if given is None:
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    project.write("net.py", "import os\nraise KeyError(os.environ['ORT_DISABLE_TELEMETRY'])")
    with pytest.raises(crosspath.CrosspathError, match=f"KeyError: '{seen}'"):
        crosspath.breaks("net.py")


def test_ctrl_c_keeps_the_finished_rows_of_portability_and_prints_those_of_breaks(project):
    project.model("net.py", PLAIN)
    project.write("slow.py", "import time\nopen('waiting', 'w').close()\ntime.sleep(999)")
    env = project.plant_paths(
        hang=ENDING.format(ending="open('waiting', 'w').close(); time.sleep(999)")
    )

    def interrupted(*arguments, until=lambda: True):
        parent = project.popen(*arguments, "--device", "cpu", env=env)
        wait_for(lambda: (project.root / "waiting").exists() and until())
        parent.send_signal(signal.SIGINT)
        stdout, _ = parent.communicate()
        (project.root / "waiting").unlink()
        assert parent.returncode == 130
        return stdout

    assert "0 breaks and 1 graph" in interrupted("breaks", "net.py", "slow.py", "--jobs", "1")
    saved = (project.root / "o/run.json").exists
    interrupted(
        "portability", "net.py", "--paths", "eager,hang", "--jobs", "2", "--out", "o", until=saved
    )
    (kept,) = crosspath.load("o").results
    assert [row.status for row in kept.rows] == ["ok", "not_run"] and kept.status == "not_run"
