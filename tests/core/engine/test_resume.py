import pytest

import crosspath
from crosspath.engine.options import read_options


def test_shards_cover_each_model_once():
    shards = [read_options({"shard": f"{index}/2"}).specs(["mlp", "vit", "t5"]) for index in (1, 2)]
    assert [[spec.name for spec in shard] for shard in shards] == [["mlp", "t5"], ["vit"]]


@pytest.mark.parametrize("options", [{"shard": "0/2"}, {"shard": "1/3"}, {"resume": True}])
def test_a_shard_or_resume_that_cannot_work_is_refused(options):
    with pytest.raises(crosspath.CrosspathError, match=f"--{next(iter(options))}"):
        crosspath.run(["mlp", "llama"], **options)


CRASHES_ONCE = """
import os, pathlib
from crosspath.paths.eager import prepare as eager

def prepare(workload, target):
    scratch = pathlib.Path(os.environ["CROSSPATH_WORKER_FOLDER"]).parent
    with open("snapshots", "a") as counts:
        print(len(list(scratch.glob("*/*/snapshot"))), file=counts)
    if isinstance(workload.module, nn.Tanh) and not os.path.exists("crashed"):
        open("crashed", "w").close()
        for _ in range(20_000):
            os.write(2, b"noise " * 1000)
        os._exit(3)
    return eager(workload, target)
"""


def test_a_suite_outlives_a_bad_build_and_resumes_what_crashed_or_was_edited(project):
    for name, layer in {"kept": "ReLU", "crashes": "Tanh", "edited": "GELU", "bad": "Gone"}.items():
        project.write(
            f"{name}.py", f"from sizes import N\nbuild = lambda: (nn.{layer}(), torch.ones(N))"
        )
    project.write("sizes.py", "N = 4")
    project.write("helper.py", "")
    project.write("edited.py", "import helper\nbuild = lambda: (nn.GELU(), torch.ones(4))")
    env = project.plant_paths(once=CRASHES_ONCE)
    models = ("bad.py", "kept.py", "crashes.py", "edited.py")
    flags = ("--paths", "once", "--device", "cpu", "--out", "run", "--resume")
    done = project.cli("run", *models, *flags, env=env)
    bad, kept, crashed, edited = crosspath.load("run").results
    assert done.returncode == 2 and "bad.py could not be built" in done.stderr
    assert (bad.status, bad.stage) == ("failed", "build") and "Gone" in bad.reason
    assert [row.status for row in (kept, crashed, edited)] == ["ok", "crashed", "ok"]
    assert 1000 < len(crashed.traceback) < 20_000
    assert (project.root / "snapshots").read_text().split() == ["1"] * 3

    refused = project.cli("run", *models, *flags, "--seed", "1", env=env)
    assert refused.returncode == 2 and "another seed" in refused.stderr
    project.write("helper.py", "# edited")
    assert project.cli("run", *models[1:], *flags, env=env).returncode == 0
    rows = zip((kept, crashed, edited), crosspath.load("run").results, strict=True)
    assert [before.samples_ms == after.samples_ms for before, after in rows] == [True, False, False]


def test_new_weights_are_an_edit(project):
    """In a file that `build` opens, or in a checkpoint's or a capture's folder."""
    import torch

    from crosspath.base.files import stamp

    def finished():
        options = {"paths": "eager", "device": "cpu", "out": "run", "resume": True}
        run = crosspath.run(["net.py", "cap"], **options, progress=False)
        return [row.samples_ms for row in run.results]

    with crosspath.watch(capture="cap"):
        torch.nn.Linear(2, 2).eval()(torch.ones(2))
    torch.save(torch.ones(2), "input.pt")
    project.write("net.py", "build = lambda: (nn.ReLU(), torch.load('input.pt'))")
    before = finished()
    assert finished() == before
    sources = crosspath.load("run").environment["sources"]
    assert sources["cap/Linear"].keys() >= {"cap/Linear", "cap/Linear/model.pt"}
    project.write("cap/Linear/call-1.pt", "")
    assert stamp("cap/Linear") != sources["cap/Linear"]["cap/Linear"]
    (project.root / "cap/Linear/call-1.pt").unlink()
    torch.save(torch.zeros(2), "input.pt")
    assert [old == new for old, new in zip(before, finished(), strict=True)] == [False, True]
