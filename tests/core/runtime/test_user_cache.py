"""What is kept between commands, and how much of it."""

import os

import pytest

import crosspath
from crosspath.capture.internals.graph_caches import GraphCaches
from crosspath.capture.internals.patching import TorchInternalsChanged
from crosspath.capture.internals.precompiled_headers import PrecompiledHeaders
from crosspath.engine.model_specs import parse_spec
from crosspath.engine.path_registry import known_paths
from crosspath.records.case import Case
from crosspath.runtime import machine, user_cache
from crosspath.runtime.pool import Caches, WorkerPool
from crosspath.runtime.requests import OpenBuilder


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
    with PrecompiledHeaders(tmp_path) as files:
        files._get(lambda: cut_short.exists() or cut_short.write_text("all"))
    assert (whole.read_text(), cut_short.read_text()) == ("half", "all") and files.building_s


CUSTOM_OP = """
import os
library = torch.library.Library("tested", "DEF")
library.define("act(Tensor x) -> Tensor")
library.impl("act", getattr(torch, os.environ["CROSSPATH_TEST_ACT"]), "CompositeImplicitAutograd")

def build():
    return (lambda x: torch.ops.tested.act(x) * 2), (torch.ones(4),)
"""


def test_a_custom_op_that_changed_is_compiled_again(project, monkeypatch):
    project.write("net.py", CUSTOM_OP)
    for act in ("sin", "cos"):
        monkeypatch.setenv("CROSSPATH_TEST_ACT", act)
        (row,) = crosspath.kernels("net.py", device="cpu", progress=False).results
        assert row.status == "ok" and any(f"{act}(" in text for text in row.files.values())


def test_graphs_are_kept_by_the_users_files(project, monkeypatch):
    import torch
    from torch._inductor.codecache import FxGraphCache

    def folder():
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        return FxGraphCache._get_tmp_dir()

    usual = FxGraphCache._get_tmp_dir()
    project.write("my_lowerings.py", "# anything", prelude="")
    monkeypatch.syspath_prepend(project.root)
    with GraphCaches(project.root):
        before = folder()
        assert folder() == before
        __import__("my_lowerings")
        assert folder() != before
    assert FxGraphCache._get_tmp_dir() == usual
    monkeypatch.delattr(FxGraphCache, "_get_tmp_dir")
    with pytest.raises(TorchInternalsChanged), GraphCaches(project.root):
        pass


def test_other_cpus_and_users_do_not_share_a_folder(tmp_path, monkeypatch):
    folders = set()
    for flags in ("sse2 avx2", "sse2 avx2 avx512f"):
        (tmp_path / "cpuinfo").write_text(f"model name : AMD EPYC\nflags : {flags}\n")
        monkeypatch.setattr(machine, "CPU_INFO", str(tmp_path / "cpuinfo"))
        folders.add(user_cache.entry(tmp_path))
    assert [folder.stat().st_mode & 0o077 for folder in folders] == [0, 0]


def test_each_thread_count_has_its_own_caches_and_each_gpu_its_jax_platform(tmp_path):
    def variables(**case):
        request = OpenBuilder(Case(parse_spec("mlp"), known_paths()["xla"], **case))
        return pool._environment(tmp_path, request)

    for caches in (Caches(), Caches(tmp_path)):
        with WorkerPool(caches) as pool:
            one, two = variables(threads=1), variables(threads=2, device="xpu")
        for name in ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            assert one[name] != two[name]
        assert (one["JAX_PLATFORMS"], two["JAX_PLATFORMS"]) == ("cpu", "oneapi,cpu")


def test_a_cold_run_measures_its_own_roofline_and_keeps_nothing(project):
    project.write("net.py", "build = lambda: (nn.ReLU(), torch.ones(4))")
    crosspath.run("net.py", paths="eager", device="cpu", progress=False)
    kept = {file: file.read_bytes() for file in user_cache.home().glob("roofline/cpu-float32-*")}
    run = crosspath.run("net.py", paths="eager", device="cpu", cold=True, progress=False)
    assert kept and run.results[0].roofline.measured >= run.environment["started"]
    assert {file: file.read_bytes() for file in kept} == kept
