"""The three kinds of file that we read all go through the same door."""

import codecs
import os
from pathlib import Path

import pytest

from crosspath import CrosspathError, load
from crosspath.engine.config import find_config
from crosspath.storage.baseline import read_baseline

DATA = Path(__file__).parents[2] / "data"
READERS = {
    "run.json": (load, (DATA / "run-format-1.json").read_text()),
    "baseline.json": (read_baseline, (DATA / "baseline-1.json").read_text()),
    "pyproject.toml": (lambda f: find_config(f.parent), '[tool.crosspath]\nmodels = ["né.py"]\n'),
}
each_file = pytest.mark.parametrize("name", READERS)


@each_file
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16-le"),
    ],
    ids=["bom", "utf-16-crlf", "utf-16-be", "cr", "no-mark"],
)
def test_it_reads_the_same_however_an_editor_saved_it(tmp_path, name, save):
    (read, text), file = READERS[name], tmp_path / name
    file.write_bytes(text.encode())
    plain = read(file)
    file.write_bytes(save(text))
    if name.endswith("toml") and b"\0" in file.read_bytes():  # pip would not read it either
        with pytest.raises(CrosspathError, match="not UTF-8"):
            read(file)
    else:
        assert read(file) == plain


@each_file
@pytest.mark.parametrize(
    "data, cause",
    [
        ("{}".encode("utf-16")[:-1], "text, or is cut short"),
        ("é = 1".encode("latin-1"), "not UTF-8"),
    ],
)
def test_an_encoding_that_cannot_be_read_is_named(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CrosspathError, match=cause):
        READERS[name][0](tmp_path / name)


@pytest.mark.parametrize("name, megabytes", [*zip(READERS, (512, 16, 1), strict=True)])
def test_a_file_beyond_its_size_is_refused_unread(tmp_path, name, megabytes):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, megabytes * 1_000_000 + 1)
    with pytest.raises(CrosspathError, match=f"limit for such a file is {megabytes} MB"):
        READERS[name][0](tmp_path / name)


@each_file
def test_deep_nesting_is_refused(tmp_path, name):
    depth, key = 200_000, "a = " if name.endswith("toml") else ""
    (tmp_path / name).write_text(key + "[" * depth + "]" * depth)
    with pytest.raises(CrosspathError, match="nested too deeply"):
        READERS[name][0](tmp_path / name)


def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CrosspathError, match="not an ordinary file"):
        load(tmp_path / "pipe")
