"""What is kept between commands, and how much of it."""

import os

import pytest

import crosspath
from crosspath.capture.internals.machine_files import MachineFiles
from crosspath.runtime import user_cache


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CROSSPATH_CACHE")
    return user_cache.home()


def test_the_least_recently_used_goes_once_no_command_is_using_any(home, monkeypatch):
    monkeypatch.setenv(user_cache.LIMIT_VARIABLE, "25e-6")
    with user_cache.in_use():
        with user_cache.in_use():
            folders = [user_cache.entry(home / user_cache.MODELS, name) for name in "abc"]
            (others := home / user_cache.MODELS / "notes").mkdir()
            for age, folder in enumerate([*folders, others]):
                (folder / "code").write_bytes(bytes(10_000))
                os.utime(folder, (100 - age, 100 - age))
        assert all(folder.exists() for folder in folders)
    assert [folder.exists() for folder in (*folders, others)] == [True, True, False, True]


def test_a_folder_that_cannot_be_written_is_done_without_and_a_bad_limit_is_not(home, monkeypatch):
    home.write_text("")
    with user_cache.in_use() as folder:
        assert folder is None
    monkeypatch.setenv(user_cache.LIMIT_VARIABLE, "lots")
    with pytest.raises(crosspath.CrosspathError, match="gigabytes"):
        crosspath.run("mlp")


def test_what_a_killed_worker_was_writing_is_built_again(tmp_path):
    whole, cut_short = tmp_path / "whole.so", tmp_path / "header.gch"
    for moment, file in enumerate([whole, tmp_path / "busy", cut_short]):
        file.write_text("half")
        os.utime(file, (moment, moment))
    with MachineFiles(tmp_path) as files:
        files._get(lambda: cut_short.exists() or cut_short.write_text("all"))
    assert (whole.read_text(), cut_short.read_text()) == ("half", "all") and files.building_s
