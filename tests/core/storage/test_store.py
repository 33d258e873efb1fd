import contextlib
import errno
import fcntl
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import crosspath
from crosspath import CrosspathError, load, report
from crosspath.reports import FORMATS
from crosspath.storage.baseline import read_baseline
from crosspath.storage.run_folder import RunFolder
from crosspath.storage.runs import load_all, to_json

DATA = Path(__file__).parents[2] / "data"
STORED = DATA / "run-format-1.json"
RELEASED_RUNS = sorted([*DATA.glob("*-format-*.json"), *DATA.glob("runs-a8b5fc8/*.json")])


def holds_all(new, old):
    """A later release may add keys, at any depth."""
    if isinstance(old, dict):
        return all(holds_all(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds_all(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize("file", RELEASED_RUNS, ids=lambda file: file.name)
def test_a_run_from_a_release_opens_whole(file):
    stored, reopened = json.loads(file.read_text()), json.loads(to_json(load(file)))
    assert holds_all(reopened["environment"], stored["environment"])
    assert holds_all(reopened["results"], stored["results"])
    run = load(file)
    for row, keys in zip(run.results, stored["results"], strict=True):
        assert all(hasattr(row, key) for key in keys)
    assert all(crosspath.report(run, format=format) for format in FORMATS)


def test_a_baseline_from_a8b5fc8_passes_on_the_code_that_it_was_made_from(project):
    shutil.copytree(DATA / "baseline-a8b5fc8", project.root, dirs_exist_ok=True)
    assert project.cli("check", "net.py").returncode == 0
    assert read_baseline(project.root / "crosspath-baseline.json").programs


def test_json_is_strict():
    run = load(STORED)
    run.results[0].error = float("nan")
    assert json.loads(to_json(run), parse_constant=pytest.fail)["results"][0]["error"] is None


def test_a_second_run_into_a_folder_keeps_the_first(tmp_path):
    run = load(STORED)
    for seed in (1, 2):
        run.environment["seed"] = seed
        with RunFolder(tmp_path) as folder:
            folder.save(run)
            folder.save(run)
    assert load(tmp_path).environment["seed"] == 2
    assert [load(file).environment["seed"] for file in (tmp_path / "earlier").iterdir()] == [1]


def test_a_file_that_we_did_not_write_is_left_alone(tmp_path):
    (tmp_path / "run.json").write_text('{"mine": true}')
    with pytest.raises(CrosspathError, match="left alone"), RunFolder(tmp_path):
        pass
    assert (tmp_path / "run.json").read_text() == '{"mine": true}'


def test_two_runs_cannot_write_to_one_folder_at_once(tmp_path):
    with (
        RunFolder(tmp_path),
        pytest.raises(CrosspathError, match="another run"),
        RunFolder(tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda text: text[:500], "not a whole crosspath run"),
        (lambda text: "", "it is empty"),
        (lambda text: '{"format": 7, "name": "another tool"}', "not a whole crosspath run"),
        (lambda text: text.replace('"gpus": [', '"gpus": [3, '), "hardware.gpus"),
        (lambda text: "[1]", "not a whole crosspath run"),
        (lambda text: text.replace('"status": "ok"', '"status": 3'), "status"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade crosspath"),
    ],
)
def test_a_damaged_or_newer_run_gets_a_message(tmp_path, damage, message):
    (tmp_path / "run.json").write_text(damage(STORED.read_text()))
    with pytest.raises(CrosspathError, match=message):
        load(tmp_path)


def test_a_folder_of_runs_and_a_list_of_runs_open_as_several(tmp_path):
    runs = [load(DATA / "shapes-format-1.json"), load(STORED)]
    for name, run in zip(("shard-2", "shard-10"), runs, strict=True):
        with RunFolder(tmp_path / name) as folder:
            folder.save(run)
    (tmp_path / "list.json").write_text(report(tmp_path, format="json"))
    listed = [replace(run, verdicts=[]) for run in load_all(tmp_path / "list.json")]
    assert load_all(tmp_path) == listed == runs
    with pytest.raises(CrosspathError, match="holds 2 runs"):
        load(tmp_path)


def test_a_full_disk_leaves_the_earlier_run_where_it_was(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.copy(STORED, tmp_path / "run.json")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(CrosspathError, match="No space left"), RunFolder(tmp_path) as folder:
        folder.save(load(DATA / "shapes-format-1.json"))
    assert [file.name for file in tmp_path.iterdir()] == ["run.json"]
    assert (tmp_path / "run.json").read_bytes() == STORED.read_bytes()


def test_the_loser_of_a_race_for_a_new_folder_leaves_it_to_the_winner(tmp_path, monkeypatch):
    out, flock = tmp_path / "out", fcntl.flock
    with contextlib.ExitStack() as stack:
        winner = RunFolder(out)

        def overtaken(*arguments):
            monkeypatch.setattr(fcntl, "flock", flock)
            stack.enter_context(winner)
            flock(*arguments)

        monkeypatch.setattr(fcntl, "flock", overtaken)
        with pytest.raises(CrosspathError, match="another run"), RunFolder(out):
            pass
        winner.save(load(STORED))
    assert load(out) == load(STORED)
