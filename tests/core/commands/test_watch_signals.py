"""`watch`, when its program or it gets a signal."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

import crosspath

PYTHON = sys.executable
FORKING = """
import os, subprocess, sys, time
function = torch.compile(lambda x: (x.sin(), print(end="")), backend="eager")
function(torch.ones(2))
for rank in "01":
    os.environ["RANK"] = rank
    if not (child := os.fork()):
        function(torch.ones(3))
        os._exit(0)
    os.waitpid(child, 0)
stray = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(os.getpid(), stray.pid, flush=True)
time.sleep(600)
"""


def is_gone(pid, patience=0.0):
    deadline = time.monotonic() + patience
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def test_a_killed_program_leaves_a_report_and_its_processes_live_on(project):
    project.write("forks.py", FORKING)
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork
    process = project.popen("watch", "--out", "o", "--", PYTHON, "forks.py", env=no_gpu)
    main, stray = map(int, process.stdout.readline().split())
    os.kill(main, signal.SIGKILL)
    _, report = process.communicate(timeout=60)
    assert process.returncode == 137 and "ended by SIGKILL" in report and not is_gone(stray)
    os.kill(stray, signal.SIGKILL)
    rows = crosspath.load("o").results
    assert [(row.rank, len(row.recompiles) > 0) for row in rows] == [
        (None, False),
        (0, True),
        (1, True),
    ]
    assert all(len(row.breaks) == 1 for row in rows) and report.count("ranks 0 and 1 agree") == 1


WAITS = """
import os, signal, sys, time
heard = []
signal.signal(signal.SIGINT, lambda *_: heard.append(1))
print(os.getpid(), flush=True)
while not heard:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(heard))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_program_once(project, send):
    process = project.popen("watch", "--", PYTHON, "-c", WAITS, start_new_session=True)
    process.stdout.readline()
    send(process.pid, signal.SIGINT)
    assert "Nothing was compiled" in process.communicate(timeout=60)[1]
    assert process.returncode == 11


SAVES = """
import os, pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(os.getpid(), flush=True)
signal.sigwait([signal.SIGTERM])
while not os.path.exists("go"):
    time.sleep(0.01)
pathlib.Path("checkpoint").write_text(str(signal.sigpending()))
"""


def under_a_launcher(project):
    launcher = f"{shlex.join([PYTHON, '-c', SAVES])} 2>&1; echo finished"
    process = project.popen("watch", "--", "sh", "-c", launcher, start_new_session=True)
    return process, int(process.stdout.readline())


def test_a_checkpoint_is_saved_after_a_signal_to_the_group_has_ended_its_launcher(project):
    process, saver = under_a_launcher(project)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(60) == 128 + signal.SIGTERM
    (project.root / "go").touch()
    assert is_gone(saver, patience=20) and (project.root / "checkpoint").read_text() == "set()"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_for_one_process_does_not_reach_its_children(project, number):
    process, saver = under_a_launcher(project)
    launcher = psutil.Process(saver).ppid()
    (project.root / "go").touch()
    process.send_signal(number)
    process.wait(60)
    assert is_gone(launcher, patience=20) and not is_gone(saver, patience=0.3)
    os.kill(saver, signal.SIGKILL)


def test_ctrl_c_at_a_terminal_reaches_the_program_once(project):
    terminal, its_side = pty.openpty()
    login = f"import os, sys; os.login_tty({its_side}); os.execv(sys.executable, sys.argv[1:])"
    command = [PYTHON, "-m", "crosspath", "watch", "--", PYTHON, "-c", WAITS]
    process = subprocess.Popen([PYTHON, "-c", login, *command], pass_fds=[its_side])
    os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert process.wait(60) == 11
    os.close(terminal), os.close(its_side)


def test_killing_watch_itself_ends_the_program(project):
    process = project.popen("watch", "--", PYTHON, "-c", WAITS)
    main = int(process.stdout.readline())
    process.kill()
    process.communicate(timeout=60)
    assert is_gone(main, patience=20)


def test_stop_after_ends_it_and_is_no_failure(project):
    done = project.cli("watch", "--stop-after", "0.3", "--format", "json", "--", "sleep", "600")
    (row,) = json.loads(done.stdout)["results"]
    assert (done.returncode, row["exit_code"]) == (0, -signal.SIGTERM)
    assert "no Python was seen" in row["warnings"][0]
