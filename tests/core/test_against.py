"""`run --against`: another commit or installation, timed in the same rounds."""

import subprocess
import sys

import pytest

import crosspath
from crosspath.base.records import Interval
from crosspath.commands import against

MODEL = """
    import settings

    def build():
        weight = torch.load("weight.pt")
        return lambda x: torch.stack([x @ weight for _ in range(settings.STEPS)]), torch.ones(4)
"""


def git(*words):
    someone = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *someone, *words], check=True, capture_output=True).stdout


@pytest.fixture
def repository(project):
    import torch

    project.write("src/settings.py", "STEPS = 1", prelude="")
    project.write(".gitignore", "*.pt\n__pycache__\nkept", prelude="")
    torch.save(torch.eye(4), "weight.pt")
    git("init")
    git("add", ".")
    git("commit", "-m", "One step")
    project.write("src/settings.py", "STEPS = 3", prelude="")
    project.write("net.py", MODEL)
    return project


def test_each_side_runs_its_own_code_and_the_working_tree_is_left_alone(repository, monkeypatch):
    monkeypatch.setattr(against, "_is_doubtful", lambda *_: True)
    monkeypatch.setattr(against, "_MORE_PROCESSES", 1)
    monkeypatch.setenv("PYTHONPATH", "src")
    monkeypatch.syspath_prepend(repository.root / "src")
    monkeypatch.syspath_prepend(repository.root)
    state = git("status", "--porcelain"), git("reflog"), git("stash", "list")
    sides = {"against": "HEAD", "against_python": sys.executable}
    run = crosspath.run("net.py", **sides, paths="eager", device="cpu", out="kept", progress=False)
    (row,) = run.results
    assert (run.command, row.statuses) == ("diff", ("ok", "ok"))
    assert row.kernel_counts[1] > row.kernel_counts[0] and row.slowdown and not row.drift
    assert "at HEAD" in str(crosspath.load("kept"))
    assert (git("status", "--porcelain"), git("reflog"), git("stash", "list")) == state

    before, after = (crosspath.load(f"kept/{side}") for side in ("before", "after"))
    for factor, kinds in {1.1: ["slower"], 1.02: [], 0.9: ["faster"]}.items():
        for side, scale in ((before, 1), (after, factor)):
            (own,) = side.results
            # A drift that is far larger than the change, and that both sides share.
            own.samples_ms = [[scale * (1 + number % 3)] for number in range(12)]
            own.notices, own.latency_ms = [], Interval(2 * scale, 1.9 * scale, 2.1 * scale)
        (row,) = crosspath.diff(before, after).results
        assert [c.kind for c in row.changes if c.kind in ("slower", "faster")] == kinds


def test_a_model_that_reaches_back_into_the_working_tree_is_refused(repository):
    reach = f"    import sys; sys.path.insert(0, {str(repository.root / 'src')!r})"
    repository.write("net.py", reach + MODEL)
    with pytest.raises(crosspath.CrosspathError, match=r"still imports src/settings\.py"):
        crosspath.run("net.py", against="HEAD", paths="eager", device="cpu", progress=False)


def test_what_cannot_be_compared_is_refused_with_its_cause(repository):
    git("add", "net.py")
    refusals = {
        "no commit '--all'": {"models": "net.py", "against": "--all"},
        "at HEAD, there is no net.py": {"models": "net.py", "against": "HEAD"},
        "not in your repository": {"models": "mlp", "against": "HEAD"},
        "no Python at absent": {"models": "mlp", "against_python": "absent"},
        "cannot run crosspath's workers": {"models": "mlp", "against_python": "false"},
    }
    for cause, arguments in refusals.items():
        with pytest.raises(crosspath.CrosspathError, match=cause):
            crosspath.run(**arguments, progress=False)
