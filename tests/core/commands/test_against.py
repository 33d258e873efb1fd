"""`run --against`: another commit or installation, timed in the same rounds."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import crosspath
from crosspath.base.stats import Interval
from crosspath.commands.run import against
from crosspath.commands.run.checkout import check_out
from crosspath.commands.run.shared_code import refuse_shared_code
from crosspath.records.artifacts import ModelInfo
from crosspath.records.case import Revision

MODEL = """
    import settings

    def build():
        weight = torch.load("weight.pt")
        if settings.STEPS == 1:
            torch.save(weight * 2, "data/notes.pt")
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
    project.write("data/notes.pt", "mine", prelude="")
    (project.root / ".#net.py").symlink_to("me@host.1234:1")  # an editor's lock
    git("init")
    git("add", "src", ".gitignore")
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
    assert (repository.root / "data/notes.pt").read_text() == "mine"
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


def test_a_model_that_imports_an_installed_copy_of_the_changed_code_is_refused(
    repository, monkeypatch, tmp_path_factory
):
    site = tmp_path_factory.mktemp("env") / "site-packages"
    shutil.copytree("src", site)
    monkeypatch.syspath_prepend(site)
    with pytest.raises(crosspath.CrosspathError, match="imports the installed settings"):
        crosspath.run("net.py", against="HEAD", paths="eager", device="cpu", progress=False)


@pytest.fixture
def checked_out(tmp_path_factory):
    return lambda: check_out("HEAD", tmp_path_factory.mktemp("pool"), 60, print)


def test_shared_code_is_refused_only_where_it_hides_a_change(
    repository, checked_out, monkeypatch, tmp_path_factory
):
    def refusal(**loaded):
        checkout = checked_out()
        revision = Revision("at HEAD", sys.executable, checkout.copy, (), None)
        try:
            refuse_shared_code(revision, checkout, ModelInfo(None, {}, "float32", "eval", **loaded))
        except crosspath.CrosspathError as error:
            return error.cause
        return None

    site = tmp_path_factory.mktemp("env") / "site-packages"
    monkeypatch.syspath_prepend(site)
    repository.write(site / "settings.py", "ANOTHER_PROJECTS = 1", prelude="")
    assert refusal(packages=[str(site / "settings.py")]) is None
    pips = {"url": repository.root.as_uri(), "dir_info": {}}
    repository.write(site / "mine-1.dist-info/direct_url.json", json.dumps(pips), prelude="")
    repository.write(site / "mine-1.dist-info/RECORD", "settings.py,,", prelude="")
    assert "the installed settings" in refusal(packages=[str(site / "settings.py")])

    library = repository.write("src/fast.so", "built", prelude="")
    assert refusal(libraries=[str(library)]) is None
    repository.write("src/fast.cpp", "// new", prelude="")
    git("add", "src/fast.cpp")
    assert "src/fast.so was built in the working tree" in refusal(libraries=[str(library)])


def test_the_copy_has_no_way_back_and_takes_only_what_is_needed(repository, checked_out):
    for name in ("far/away.txt", "src/same.big", "src/other.big", ".venv/pyvenv.cfg"):
        repository.write(name, "old", prelude="")
    repository.write(".gitattributes", "*.big filter=logged", prelude="")
    Path("tracked-link").symlink_to(repository.root / "data")
    git("add", "far", "src", ".gitattributes", "tracked-link")
    git("commit", "-m", "More")
    git("sparse-checkout", "set", "src", "data", ".venv")
    git("config", "filter.logged.smudge", "echo %f >> .git/smudged; cat")
    repository.write("src/other.big", "newer", prelude="")
    Path("link").symlink_to(repository.root / "data/notes.pt")
    checkout = checked_out()
    for name in ("link", "tracked-link/notes.pt", "data/notes.pt"):
        (checkout.copy / name).write_text("overwritten")
    assert Path("data/notes.pt").read_text() == "mine"
    assert not (checkout.copy / "far").exists() and not (checkout.copy / ".venv").exists()
    assert Path(".git/smudged").read_text().split() == ["src/other.big"]
    assert checkout.changed == {"src/other.big"}
    assert checkout.moved(".venv/lib") == ".venv/lib"
